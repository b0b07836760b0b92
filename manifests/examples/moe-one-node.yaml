# Qwen3-30B-A3B on one node with four 80 GB GPUs: two for prompts and two for streams. Not run yet.
# Experts exchange tokens through DeepEP if the worker image has it (docs/experts.md), and by all-to-all if not.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: qwen-moe}
spec:
  model: Qwen/Qwen3-30B-A3B
  prefill:
    engine: {tp: 2}               # both GPUs work on each prompt
  decode:
    engine: {dp: 2, ep: 2}        # each GPU has streams of its own, and half of the experts
