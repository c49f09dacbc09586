apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-etcd-restore-argocd
  namespace: argocd
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-pause}
subjects: [{kind: ServiceAccount, name: stepback-etcd-restore, namespace: stepback}]
