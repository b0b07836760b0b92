#!/bin/bash
# The init process of the cluster's namespaces: when it ends, the kernel ends all the rest.
# Nothing here may change a setting of the machine outside them.
set -euo pipefail
[ $$ = 1 ] || { echo "run up.sh instead" >&2; exit 1; }
. "$(dirname "$0")/env.sh"
PKI=$STATE/pki
cd "$STATE"
export LD_LIBRARY_PATH=$E2E_HOME/deb/usr/lib/$(uname -m)-linux-gnu
export XTABLES_LIBDIR=$LD_LIBRARY_PATH/xtables

start() { "$@" >"$STATE/log/$1.log" 2>&1 & }
await() { echo "$SECONDS s: waiting for $*"; until "$@" >/dev/null 2>&1; do sleep 0.5; done; }

# --- The network. There is no default route, so nothing can leave.
hostname node1
ip link set lo up
ip link add cni0 address 02:00:0a:f4:00:01 type bridge # a fixed MAC, or it changes as pods come and go
ip addr add $NODE_IP/24 dev cni0
ip link set cni0 up
ip route add 10.96.0.0/16 dev cni0
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1 # both belong to the namespace

# --- Private copies of the paths that kubelet, containerd and CNI have built in.
mkdir -p var/lib var/log sysctl cni
mkdir -m 777 volume
mount -n -t tmpfs tmpfs /run
mount --bind var/lib /var/lib
mount --bind var/log /var/log
# The images take 4 GB there, and on a disk most of the time that the cluster needs to start.
if [ "$(awk '/MemAvailable/ {print $2}' /proc/meminfo)" -gt $((14 << 20)) ]; then
  mkdir var/lib/containerd
  mount -n -t tmpfs tmpfs /var/lib/containerd
fi
umount -R /sys/fs/cgroup
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controller _; do
  [ -n "$controller" ] || continue
  mkdir "/sys/fs/cgroup/${controller#name=}"
  mount -t cgroup -o "${controller/name=/none,name=}" cgroup "/sys/fs/cgroup/${controller#name=}"
done </proc/self/cgroup
# kubelet would write these machine-wide settings. It gets private files that hold what it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=sysctl/$(basename "${setting%=*}")
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared / # unshare has made it private, so nothing reaches the machine

# --- The container runtime, which unpacks the images while the control plane starts.
cat >cni/10-bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/24"}]], "routes": [{"dst": "10.96.0.0/16"}]}
}]}
END
cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
  cni = { bin_dir = "$E2E_HOME/deb/usr/lib/cni", conf_dir = "$STATE/cni" }
END
start containerd --config containerd.toml
await ctr version
tar -C "$E2E_HOME/images" -c . | ctr -n k8s.io images import - &
importing=$!

# --- The control plane.
start etcd --data-dir=etcd \
  --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379 \
  --listen-peer-urls=http://127.0.0.1:2380 --initial-advertise-peer-urls=http://127.0.0.1:2380 \
  --initial-cluster=default=http://127.0.0.1:2380
start kube-apiserver --advertise-address=$NODE_IP --etcd-servers=http://127.0.0.1:2379 \
  --service-cluster-ip-range=10.96.0.0/16 --authorization-mode=Node,RBAC \
  --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
  --tls-cert-file="$PKI/server.crt" --tls-private-key-file="$PKI/server.key" --client-ca-file="$PKI/ca.crt" \
  --service-account-issuer=https://kubernetes.default.svc \
  --service-account-key-file="$PKI/service-accounts.key" \
  --service-account-signing-key-file="$PKI/service-accounts.key" \
  --kubelet-client-certificate="$PKI/admin.crt" --kubelet-client-key="$PKI/admin.key" \
  --kubelet-certificate-authority="$PKI/ca.crt" --kubelet-preferred-address-types=InternalIP
await kubectl get --raw /readyz
start kube-controller-manager --kubeconfig=controllers.conf --leader-elect=false --secure-port=0 \
  --use-service-account-credentials --service-account-private-key-file="$PKI/service-accounts.key" \
  --root-ca-file="$PKI/ca.crt" --flex-volume-plugin-dir="$STATE/flex"
start kube-scheduler --kubeconfig=scheduler.conf --leader-elect=false --secure-port=0

# --- The node, with DNS and an ingress controller beside it.
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/server.crt
tlsPrivateKeyFile: $PKI/server.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true      # fail rather than write a machine-wide setting
oomScoreAdj: 0
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""                   # pods never get the machine's resolver
volumePluginDir: $STATE/flex
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
END
start kubelet --config=kubelet.yaml --kubeconfig=kubelet.conf --node-ip=$NODE_IP
# The zeros keep kube-proxy from the conntrack settings, some of which are machine-wide.
start kube-proxy --kubeconfig=proxy.conf --proxy-mode=iptables --cluster-cidr=10.244.0.0/24 --oom-score-adj=0 \
  --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
cat >Corefile <<END
cluster.local:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG e2e
  }
}
END
start coredns -conf Corefile
start traefik --global.checkNewVersion=false --global.sendAnonymousUsage=false \
  --entryPoints.web.address=127.0.0.1:$INGRESS_PORT --providers.kubernetesIngress \
  --providers.providersThrottleDuration=100ms \
  --entryPoints.websecure.address=127.0.0.1:$INGRESS_TLS_PORT --entryPoints.websecure.http.tls=true

kubectl apply -f - <<END
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: traefik, annotations: {ingressclass.kubernetes.io/is-default-class: "true"}}
spec: {controller: traefik.io/ingress-controller}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], hostPath: {path: $STATE/volume}}
END
await kubectl wait node/node1 --for=condition=Ready
# Pretend GPUs: pods can ask for them and are scheduled by them, and the engine then finds only the CPU.
kubectl patch node node1 --subresource=status \
  -p '{"status": {"capacity": {"nvidia.com/gpu": "16"}, "allocatable": {"nvidia.com/gpu": "16"}}}'
await kubectl get serviceaccount default
wait $importing
touch ready
while :; do sleep 3600 & wait $! || true; done # reap orphans
