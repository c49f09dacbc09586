# The least that capture needs. Replace my-app with the target's namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-capture
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-self
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-self}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-records
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-records}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-location
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-location}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-work
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-target
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture-target}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-capture-cluster
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture-cluster}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
