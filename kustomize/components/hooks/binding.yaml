apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepback-capture-hooks
  namespace: my-app
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-hooks}
subjects: [{kind: ServiceAccount, name: stepback-capture, namespace: stepback}]
