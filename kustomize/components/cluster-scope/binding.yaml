apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-capture-cluster-scope
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-capture-target}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
