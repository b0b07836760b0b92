# No image is published: build both from the Dockerfile, push them, and name them here.
images:
  slim: localhost/tandem:0.1.0           # the operator and the routers
  worker: localhost/tandem-worker:0.1.0

# A Prometheus that scrapes the pods, such as http://prometheus-operated.monitoring:9090.
# Left empty, the autoscaler reads the pods themselves.
prometheusUrl: ""

# With false, the operator serves only the namespace of its release, and has no right outside it.
clusterWide: true

# The rest is for the operator's own pods. One replica is active, and the others stand by.
replicas: 2
imagePullSecrets: []
nodeSelector: {}
tolerations: []
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}
