# The least that recover needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-recover
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-recover-self
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-self}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-recover-records
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-records}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-recover-location
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-location}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-recover-work
  namespace: velero
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-recover}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
# If the namespace has been lost, create it first. It gets its labels and annotations back from the set.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-recover-target
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-recover-target}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-recover-cluster
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-recover-cluster}
subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
