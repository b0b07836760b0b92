# As release 0.1.0 stored it. Never edit this file: add another.
apiVersion: serving.tandem.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
  namespace: ai
  uid: '1'
  generation: 2
spec:
  model: org/broken
  engine:
    dtype: bfloat16
    maxModelLen: 8192
    loraSlots: 4
    diskCacheDir: /cache
    hostCacheGb: 1.5
  adapters:
  - name: sql
    path: /adapters/sql
  router:
    servedModelName: chat
    replicas: 1
    maxReplicas: 3
    mediaNetworks: 10.0.0.0/8,fd00::/8
  prefill:
    minReplicas: 1
    engine:
      stepTokens: 4096
  decode:
    minReplicas: 1
    maxReplicas: 4
    podTemplate:
      metadata:
        labels:
          team: ai
      spec:
        nodeSelector:
          gpu: h100
  slo:
    ttft: 500ms
    tpot: 30ms
  scaling: auto
  gpuBudget: 8
  ingress:
    host: chat.example.com
    className: traefik
    tlsSecretName: cert
  gateway:
    host: chat.example.com
    name: edge
    namespace: infra
    sectionName: https
  apiKeySecret:
    name: keys
    key: api
  adminKeySecret:
    name: keys
    key: admin
  hubTokenSecret:
    name: hub
  modelCache:
    claimName: models
status:
  observedGeneration: 2
  url: https://chat.example.com
  workers: 3/4
  decisions:
  - time: '2030-01-01T00:00:00Z'
    message: decode grows from 1 to 3
  rollout:
    attempt: e14de1b6bb
    lastGood: '{"image":"worker:1","spec":{"decode":{"maxReplicas":4,"minReplicas":1,"podTemplate":{"metadata":{"labels":{"team":"ai"}},"spec":{"nodeSelector":{"gpu":"h100"}}}},"engine":{"diskCacheDir":"/cache","dtype":"bfloat16","hostCacheGb":1.5,"loraSlots":4,"maxModelLen":8192},"hubTokenSecret":{"name":"hub"},"model":"org/good","modelCache":{"claimName":"models"},"prefill":{"engine":{"stepTokens":4096},"minReplicas":1}}}'
    rolledBack: decode worker was not ready after 30 minutes
  conditions:
  - type: Ready
    status: 'True'
    reason: Serving
    message: requests are answered
    observedGeneration: 2
    lastTransitionTime: '2030-01-01T00:00:00Z'
  - type: Progressing
    status: 'True'
    reason: Updating
    message: 2 of 3 decode workers are ready with the current spec
    observedGeneration: 2
    lastTransitionTime: '2030-01-01T01:00:00Z'
  - type: Degraded
    status: 'True'
    reason: RolledBack
    message: 'the last good revision is kept until the spec changes: decode worker was not ready after 30 minutes'
    observedGeneration: 2
    lastTransitionTime: '2030-01-01T01:00:00Z'
