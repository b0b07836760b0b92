# A HorizontalPodAutoscaler sizes the pool. It needs an adapter, such as prometheus-adapter, that serves
# `tandem_worker_running_requests` as a custom metric of pods.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: by-hpa}
spec:
  model: Qwen/Qwen3-8B
  scaling: external
  mixed: {minReplicas: 1, maxReplicas: 8}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: by-hpa}
spec:
  scaleTargetRef: {apiVersion: serving.tandem.dev/v1alpha1, kind: WorkerPool, name: by-hpa-mixed}
  minReplicas: 1   # within the pool's own bounds, or the API server refuses the HPA's writes
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: tandem_worker_running_requests}
        target: {type: AverageValue, averageValue: "64"}
