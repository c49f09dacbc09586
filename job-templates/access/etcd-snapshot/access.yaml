# The least that etcd-snapshot needs. Replace my-app with the target's namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-etcd-snapshot
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-snapshot-self
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-self}
subjects: [{kind: ServiceAccount, name: stepback-etcd-snapshot, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-snapshot-records
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-records}
subjects: [{kind: ServiceAccount, name: stepback-etcd-snapshot, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-snapshot-members
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd}
subjects: [{kind: ServiceAccount, name: stepback-etcd-snapshot, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-etcd-snapshot-cluster
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd-snapshot-cluster}
subjects: [{kind: ServiceAccount, name: stepback-etcd-snapshot, namespace: stepback}]
