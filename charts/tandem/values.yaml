# No image is published: build both from the Dockerfile, push them, and name them here.
images:
  slim: localhost/tandem:0.1.0           # the operator and the routers
  worker: localhost/tandem-worker:0.1.0

# The rest is for the operator's own pods. One replica is active, and the others stand by.
replicas: 2
imagePullSecrets: []
nodeSelector: {}
tolerations: []
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}
