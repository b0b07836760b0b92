# Names are fixed, so Helm refuses a second release: two operators would fight over every service.
# With clusterWide false, each namespace can have a release of its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-operator
  namespace: {{ .Release.Namespace | toJson }}
  labels: {app.kubernetes.io/name: tandem-operator}
spec:
  replicas: {{ .Values.replicas | toJson }}
  selector:
    matchLabels: {app.kubernetes.io/name: tandem-operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tandem-operator}
    spec:
      serviceAccountName: tandem-operator
      imagePullSecrets: {{ .Values.imagePullSecrets | toJson }}
      nodeSelector: {{ .Values.nodeSelector | toJson }}
      tolerations: {{ .Values.tolerations | toJson }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tandem-operator}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ .Values.images.slim | toJson }}
          command: [tandem, operator]
          args:
            - --router-image
            - {{ .Values.images.slim | toJson }}
            - --worker-image
            - {{ .Values.images.worker | toJson }}
            - --lease-namespace
            - {{ .Release.Namespace | toJson }}
            - --prometheus-url
            - {{ .Values.prometheusUrl | toJson }}
            {{- if not .Values.clusterWide }}
            - --namespace
            - {{ .Release.Namespace | toJson }}
            {{- end }}
            - --health-port=8080
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /live, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: health}
            timeoutSeconds: 5
          resources: {{ .Values.resources | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
