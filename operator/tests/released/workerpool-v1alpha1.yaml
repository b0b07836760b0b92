# As release 0.1.0 stored it. Never edit this file: add another.
apiVersion: serving.tandem.dev/v1alpha1
kind: WorkerPool
metadata:
  name: chat-decode
  namespace: ai
  labels:
    serving.tandem.dev/service: chat
  annotations:
    serving.tandem.dev/service: chat
    serving.tandem.dev/replicas: '3'
  ownerReferences:
  - apiVersion: serving.tandem.dev/v1alpha1
    kind: InferenceService
    name: chat
    uid: '1'
    controller: true
    blockOwnerDeletion: true
  resourceVersion: '7'
  generation: 1
  creationTimestamp: '2030-01-01T00:00:00+00:00'
  uid: WorkerPool/chat-decode
spec:
  role: decode
  replicas: 3
  minReplicas: 1
  maxReplicas: 4
status:
  replicas: 3
  readyReplicas: 2
  updatedReplicas: 2
  selector: serving.tandem.dev/service=chat,serving.tandem.dev/component=worker,serving.tandem.dev/role=decode,!serving.tandem.dev/leader
