# KEDA sizes the pool, down to zero. The query counts at the routers, which hold requests while no worker runs.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata: {name: by-keda}
spec:
  model: Qwen/Qwen3-8B
  scaling: external
  mixed: {minReplicas: 0, maxReplicas: 8}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: by-keda}
spec:
  scaleTargetRef: {apiVersion: serving.tandem.dev/v1alpha1, kind: WorkerPool, name: by-keda-mixed}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: |
          sum({__name__=~"tandem_router_(running|waiting)_requests", namespace="default", inferenceservice="by-keda"})
        threshold: "64"
