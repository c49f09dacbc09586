# The least that etcd-restore needs. Replace my-app with the target's namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-etcd-restore
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-self
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-self}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-records
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-records}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-members
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-work
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd-restore}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-etcd-restore-cluster
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd-restore-cluster}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-etcd-restore-locations
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd-snapshot-cluster}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-kubedb
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-etcd-restore-kubedb}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
