apiVersion: v1
kind: ServiceAccount
metadata:
  name: tandem-operator
  namespace: {{ .Release.Namespace | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
{{- if .Values.clusterWide }}
kind: ClusterRole
metadata:
  name: tandem-operator
{{- end }}
{{- if not .Values.clusterWide }}
kind: Role
metadata:
  name: tandem-operator-services
  namespace: {{ .Release.Namespace | toJson }}
{{- end }}
rules:
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices]
    verbs: [list, watch]
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/status, workerpools/status]
    verbs: [patch]
  # Setting blockOwnerDeletion on a child takes this right. The operator adds no finalizer.
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices/finalizers, workerpools/finalizers]
    verbs: [update]
  - apiGroups: [serving.tandem.dev]
    resources: [workerpools]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services, pods]
    verbs: [get, list, watch, create, patch, delete]
  # It makes each service's worker key, and can read no Secret but its own.
  - apiGroups: [""]
    resources: [secrets, events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
{{- if .Values.clusterWide }}
kind: ClusterRoleBinding
metadata:
  name: tandem-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tandem-operator}
{{- end }}
{{- if not .Values.clusterWide }}
kind: RoleBinding
metadata:
  name: tandem-operator-services
  namespace: {{ .Release.Namespace | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tandem-operator-services}
{{- end }}
subjects:
  - kind: ServiceAccount
    name: tandem-operator
    namespace: {{ .Release.Namespace | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tandem-operator
  namespace: {{ .Release.Namespace | toJson }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [tandem-operator]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tandem-operator]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tandem-operator
  namespace: {{ .Release.Namespace | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tandem-operator}
subjects:
  - kind: ServiceAccount
    name: tandem-operator
    namespace: {{ .Release.Namespace | toJson }}
