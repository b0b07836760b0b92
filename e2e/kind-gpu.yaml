# A kind cluster for the same tests, on a host with four NVIDIA GPUs. NOT RUN: it is written from the
# documentation of kind and of NVIDIA's container toolkit. docs/kubernetes.md has the steps.
#
# The toolkit gives a node each GPU that a mount under /var/run/nvidia-container-devices names.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: tandem
nodes:
  - role: control-plane
    extraPortMappings:
      - {containerPort: 30080, hostPort: 8080, listenAddress: 127.0.0.1} # Traefik's NodePort
  # One GPU node, since kind's volumes belong to one node and all the tests' pods mount the same claim.
  - role: worker
    labels: {nvidia.com/gpu.present: "true"}
    extraMounts:
      - {hostPath: /dev/null, containerPath: /var/run/nvidia-container-devices/all}
