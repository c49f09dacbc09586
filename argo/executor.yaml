# Argo's executor reports each step's result with the step's own service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stepback-executor
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-executor
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stepback-executor}
subjects:
  - {kind: ServiceAccount, name: stepback-capture, namespace: stepback}
  - {kind: ServiceAccount, name: stepback-verify, namespace: stepback}
  - {kind: ServiceAccount, name: stepback-recover, namespace: stepback}
  - {kind: ServiceAccount, name: stepback-drill, namespace: stepback}
  - {kind: ServiceAccount, name: stepback-etcd-snapshot, namespace: stepback}
  - {kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}
