# The least that verify needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-verify
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-verify-self
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-self}
subjects: [{kind: ServiceAccount, name: stepback-verify, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-verify-location
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-location}
subjects: [{kind: ServiceAccount, name: stepback-verify, namespace: stepback}]
