#!/bin/bash
# Ends the cluster's init by its id. The kernel then removes every process, mount and link of its namespaces.
. "$(dirname "$0")/env.sh"
if init=$(cat "$STATE/init.pid" 2>/dev/null) && grep -qsa cluster/node.sh "/proc/$init/cmdline"; then
  kill -9 "$init"
  for _ in $(seq 600); do [ -e "/proc/$init" ] || break; sleep 0.1; done
fi
if [ -f "$STATE/cgroups" ]; then
  while read -r group; do
    for _ in $(seq 100); do
      [ -d "$group" ] || break
      find "$group" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
    done
    [ ! -d "$group" ] || { echo "could not remove $group" >&2; exit 1; }
  done <"$STATE/cgroups"
fi
if [ -d "$STATE/log" ]; then
  rm -rf "$E2E_HOME/last-log"
  mv "$STATE/log" "$E2E_HOME/last-log"
fi
rm -rf --one-file-system "$STATE"
