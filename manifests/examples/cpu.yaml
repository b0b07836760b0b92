# For a cluster without GPUs. Install the operator with the Dockerfile's `worker-cpu` image.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: smol}
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: {device: cpu, maxModelLen: 2048, kvTokens: 8192}
  prefill: {minReplicas: 1}
  decode: {minReplicas: 1}
