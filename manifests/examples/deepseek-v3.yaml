# DeepSeek V3 on six nodes with eight 80 GB GPUs each: a prefill worker of two pods, and a decode worker of four.
# Not run yet. It needs the checkpoint on a ReadOnlyMany claim `models`, and a namespace that allows IPC_LOCK.
# Experts exchange tokens through DeepEP if the worker image has it (docs/experts.md), and by all-to-all if not.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: deepseek}
spec:
  model: pvc://models/DeepSeek-V3
  engine: {maxModelLen: 32768}
  router: {servedModelName: deepseek-v3}
  prefill:
    engine: {dp: 16, ep: 16}
    podTemplate: &rdma
      spec:
        containers:
          - name: worker
            securityContext:
              capabilities: {add: [IPC_LOCK]}
            resources:
              requests: {cpu: "32", memory: 512Gi}
              limits: {memory: 512Gi, rdma/ib: 1}   # as your RDMA device plugin names it
  decode:
    engine: {dp: 32, ep: 32}
    podTemplate: *rdma
  ingress: {host: deepseek.example.com}
