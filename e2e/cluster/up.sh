#!/bin/bash
# Starts a real one-node Kubernetes in namespaces of its own, without Docker or a registry.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ ! -e "$STATE" ] || { echo "$STATE exists: run down.sh first" >&2; exit 1; }
mkdir -p "$STATE"/{pki,log}
cd "$STATE/pki"

# One CA. Each component has its own identity, so that RBAC and the Node authorizer apply.
key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }
certificate() { # NAME SUBJECT [ALTERNATIVE_NAMES]
  key "$1"
  openssl req -x509 -new -key "$1.key" -subj "$2" -CA ca.crt -CAkey ca.key -days 7 -out "$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"}
}
kubeconfig() { # NAME SUBJECT
  certificate "$1" "$2"
  cat >"$STATE/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: e2e
contexts: [{name: e2e, context: {cluster: e2e, user: $1}}]
clusters: [{name: e2e, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$PWD/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PWD/$1.crt", client-key: "$PWD/$1.key"}}]
END
}
key ca
key service-accounts
openssl req -x509 -new -key ca.key -subj /CN=e2e-ca -days 7 -addext keyUsage=keyCertSign,digitalSignature \
  -out ca.crt
certificate server /CN=server "IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
kubeconfig admin /O=system:masters/CN=admin
kubeconfig kubelet /O=system:nodes/CN=system:node:node1
kubeconfig controllers /CN=system:kube-controller-manager
kubeconfig scheduler /CN=system:kube-scheduler
kubeconfig proxy /CN=system:kube-proxy

# A child of our own cgroup for each controller, so that the machine's limits still hold.
while IFS=: read -r _ controller path; do
  [ -n "$controller" ] || continue
  group=/sys/fs/cgroup/${controller#name=}${path%/}/tandem-e2e-$$
  mkdir "$group"
  echo "$group" >>"$STATE/cgroups"
  [ "$controller" != cpuset ] || for f in cpus mems; do cat "$group/../cpuset.$f" >"$group/cpuset.$f"; done
done </proc/self/cgroup

(
  while read -r group; do echo $BASHPID >"$group/cgroup.procs"; done <"$STATE/cgroups"
  exec env -i PATH="$PATH" HOME="$STATE" TANDEM_E2E_HOME="$E2E_HOME" setsid \
    unshare --pid --fork --kill-child --mount-proc --net --uts --ipc --cgroup bash "$SCRIPTS/node.sh"
) </dev/null >"$STATE/log/node.log" 2>&1 &
launcher=$!
until pgrep -P $launcher >"$STATE/init.pid" || ! kill -0 $launcher 2>/dev/null; do sleep 0.1; done

while [ $SECONDS -lt 600 ] && kill -0 $launcher 2>/dev/null; do
  [ ! -e "$STATE/ready" ] || { echo "the cluster is up after $SECONDS s"; exit 0; }
  sleep 0.5
done
echo "the cluster did not come up. After down.sh, its logs are in $E2E_HOME/last-log" >&2
tail "$STATE/log/node.log" >&2
exit 1
