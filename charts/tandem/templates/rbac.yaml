apiVersion: v1
kind: ServiceAccount
metadata:
  name: tandem-operator
  namespace: {{ .Release.Namespace | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tandem-operator
rules:
  - apiGroups: [serving.tandem.dev]
    resources: [inferenceservices]
    verbs: [get, list, watch]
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
    resources: [ingresses]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tandem-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tandem-operator}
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
