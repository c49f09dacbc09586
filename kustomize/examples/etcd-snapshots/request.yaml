# yaml-language-server: $schema=../../../docs/schemas/etcdopsrequest.json
apiVersion: ops.kubedb.com/v1alpha1
kind: EtcdOpsRequest
metadata: {name: hourly}
spec:
  type: Snapshot
  databaseRef: {name: etcd}
  timeout: 10m
  snapshot:
    repository: {name: backups}
    keep: {hourly: 48, daily: 31}
