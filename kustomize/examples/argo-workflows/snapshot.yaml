apiVersion: ops.kubedb.com/v1alpha1
kind: EtcdOpsRequest
metadata: {name: nightly}
spec:
  type: Snapshot
  databaseRef: {name: etcd}
  timeout: 10m
  snapshot: {repository: {name: backups}, keep: 30}
