# The least that a service needs. It gets one router, and one worker that does both prefill and decode.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: small}
spec:
  model: Qwen/Qwen3-0.6B
