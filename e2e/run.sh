#!/bin/bash
# Runs the cluster tests. Arguments go to pytest.
#
# With KUBECONFIG set, they run on that cluster. Otherwise this starts a one-node cluster, and removes it
# afterwards however the run ends.
set -euo pipefail
cd "$(dirname "$0")"
PYTHON=$(cd .. && pwd)/.venv/bin/python
[ -x "$PYTHON" ] || { echo "found no $PYTHON: run \`make test\` first" >&2; exit 1; }

[ -z "${KUBECONFIG:-}" ] || exec "$PYTHON" -m pytest "$@"

. cluster/env.sh
cluster/install.sh
exec 9>"$E2E_HOME/lock"
flock -n 9 || { echo "another run is using $E2E_HOME" >&2; exit 1; }
trap 'cluster/down.sh' EXIT
trap 'exit 130' INT TERM HUP
cluster/down.sh # whatever a killed run has left
"$PYTHON" cluster/images.py "$E2E_HOME"
cluster/up.sh 9>&-
[ $# != 0 ] || set -- --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# In the background, or a signal would not be handled until the tests had ended.
enter_cluster "$PYTHON" -m pytest --leave --ingress "127.0.0.1:$INGRESS_PORT" \
  --ingress-tls "127.0.0.1:$INGRESS_TLS_PORT" "$@" 9>&- &
tests=$!
trap 'kill $tests; exit 130' INT TERM HUP
wait $tests
