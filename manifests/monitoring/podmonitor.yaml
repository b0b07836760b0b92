# Has the Prometheus Operator scrape the routers and workers of every service, in every namespace.
# Add the labels by which your Prometheus picks its monitors.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: tandem}
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions:
      - {key: serving.tandem.dev/component, operator: Exists}
      - {key: serving.tandem.dev/leader, operator: DoesNotExist}   # of a worker's pods, the first
  podMetricsEndpoints:
    - port: http
      interval: 5s       # as often as the autoscaler decides
      scrapeTimeout: 4s
      # The operator adds `namespace` and `pod` by itself.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_serving_tandem_dev_service], targetLabel: inferenceservice}
        - {sourceLabels: [__meta_kubernetes_pod_label_serving_tandem_dev_component], targetLabel: component}
        - {sourceLabels: [__meta_kubernetes_pod_label_serving_tandem_dev_role], targetLabel: pool}
