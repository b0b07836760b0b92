# A gated model, fetched once into a shared cache, on chosen nodes and behind TLS. It needs the Secrets
# `hub` and `llama-tls`, and a ReadWriteMany claim `models`, in its namespace.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: llama}
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  hubTokenSecret: {name: hub, key: token}
  modelCache: {claimName: models}
  engine: {maxModelLen: 32768}
  router: {replicas: 2, servedModelName: llama}
  prefill:
    minReplicas: 1
    engine: {stepTokens: 16384}
  decode:
    minReplicas: 2
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
        containers:
          - name: worker
            resources:
              requests: {cpu: "4", memory: 32Gi}
  ingress: {host: llama.example.com, className: traefik, tlsSecretName: llama-tls}
