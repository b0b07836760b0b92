# Alerts on the metrics that podmonitor.yaml collects. Without the Prometheus Operator, `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: tandem}
spec:
  groups:
    - name: tandem
      rules:
        - alert: TandemRequestsFail
          expr: |
            sum by (namespace, inferenceservice) (rate(tandem_router_requests_total{status=~"5..|429"}[5m]))
              / sum by (namespace, inferenceservice) (rate(tandem_router_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Over 1% of the requests to {{ $labels.inferenceservice }} fail or are refused.
        - alert: TandemNoWorker
          # A service that sleeps has no worker either, but holds no request.
          expr: |
            sum by (namespace, inferenceservice) (tandem_router_waiting_requests) > 0
              unless sum by (namespace, inferenceservice) (tandem_router_workers{state="ready"}) > 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: Requests to {{ $labels.inferenceservice }} wait, and it has no ready worker.
        - alert: TandemQueueStaysLong
          expr: |
            sum by (namespace, inferenceservice) (tandem_router_waiting_requests)
              > 10 * sum by (namespace, inferenceservice) (tandem_router_workers{state="ready"})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Over 10 requests wait for each worker of {{ $labels.inferenceservice }}. Check its bounds.
        - alert: TandemTransfersFail
          # Answers stay right, since the pages are computed instead. So nothing else shows a broken link.
          expr: sum by (namespace, inferenceservice) (rate(tandem_worker_failed_transfers_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Workers of {{ $labels.inferenceservice }} cannot fetch pages from each other.
        - alert: TandemWorkersDie
          expr: |
            sum by (namespace, inferenceservice)
              (rate(tandem_router_recoveries_total{cause=~"died|silent"}[10m])) > 0
          for: 20m
          labels: {severity: warning}
          annotations:
            summary: Workers of {{ $labels.inferenceservice }} keep dying or freezing under their streams.
        - alert: TandemPodUnreadable
          expr: up{inferenceservice!=""} == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Prometheus cannot read {{ $labels.pod }}.
