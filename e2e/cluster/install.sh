#!/bin/bash
# Installs the cluster's programs under $E2E_HOME, and the few system packages that they need.
set -euo pipefail
. "$(dirname "$0")/env.sh"
fail() { echo "the one-node cluster needs $1. To use another cluster, set KUBECONFIG." >&2; exit 1; }
[ "$(id -u)" = 0 ] || fail "root"
grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release || fail "Debian 12"
[ -d /sys/fs/cgroup/memory ] || fail "cgroup v1 (boot with systemd.unified_cgroup_hierarchy=0)"
mkdir -p "$E2E_HOME"

if [ ! -e "$E2E_HOME/conda/.complete" ] || [ ! -e "$E2E_HOME/conda/bin/prometheus" ]; then
  command -v micromamba >/dev/null || fail "micromamba, to fetch Kubernetes from conda-forge"
  rm -rf "$E2E_HOME/conda"
  MAMBA_ROOT_PREFIX=$E2E_HOME/mamba micromamba create --yes --quiet --prefix "$E2E_HOME/conda" -c conda-forge \
    kubernetes-{server,node,client}=1.34.3 etcd=3.4.16 kubernetes-helm=4.2.0 coredns=1.8.4 traefik=3.7.1 \
    prometheus=2.34.0 # Debian's cannot discover pods, and this one has no promtool
  touch "$E2E_HOME/conda/.complete"
fi

missing=()
for package in iproute2 libcurl4 libibverbs1 libmnl0 libnuma1 libseccomp2 openssl procps; do
  [ "$(dpkg-query -Wf '${db:Status-Status}' $package 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} != 0 ]; then
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}"
fi

# These are unpacked, not installed, so that no service starts on the machine.
if [ ! -e "$E2E_HOME/deb/.complete" ] || [ ! -e "$E2E_HOME/deb/usr/bin/promtool" ]; then
  downloads=$(mktemp -d)
  trap 'rm -rf "$downloads"' EXIT
  chown _apt "$downloads"
  cd "$downloads"
  apt-get -qq update
  apt-get -qq download containerd runc containernetworking-plugins busybox-static catatonit prometheus \
    iptables libxtables12 libip4tc2 libip6tc2 libnftnl11 libnetfilter-conntrack3 libnfnetlink0
  for package in *.deb; do dpkg -x "$package" "$E2E_HOME/deb"; done
  for tool in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "$E2E_HOME/deb/usr/sbin/$tool"; done
  touch "$E2E_HOME/deb/.complete"
fi
