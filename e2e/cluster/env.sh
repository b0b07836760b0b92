# Source this for the one-node cluster's paths, its KUBECONFIG, and `in_cluster COMMAND`.
E2E_HOME=${TANDEM_E2E_HOME:-$HOME/.cache/tandem-e2e} # programs and images, kept between runs
STATE=$E2E_HOME/state                                # the running cluster
SCRIPTS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
NODE_IP=10.244.0.1
INGRESS_TLS_PORT=8443
INGRESS_PORT=8080 # this and the other ports are in the cluster's own network namespace

export PATH=$E2E_HOME/conda/bin:$E2E_HOME/deb/usr/bin:$E2E_HOME/deb/usr/sbin:$PATH:/usr/sbin:/sbin
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kube-cache
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm

# The cluster has no uplink, and can be reached only from inside its network namespace.
enter_cluster() { exec env NO_PROXY='*' no_proxy='*' nsenter --target "$(cat "$STATE/init.pid")" --net "$@"; }
in_cluster() { (enter_cluster "$@"); }
