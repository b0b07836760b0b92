# Prefill and decode on separate GPUs, behind an Ingress.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model: Qwen/Qwen3-8B            # a hub id, pvc://claim/path, or a folder
  prefill: {minReplicas: 1, maxReplicas: 4}
  decode: {minReplicas: 1, maxReplicas: 8}
  slo: {ttft: 500ms, tpot: 30ms}
  ingress: {host: chat.example.com}
