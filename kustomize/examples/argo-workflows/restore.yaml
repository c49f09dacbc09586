apiVersion: ops.kubedb.com/v1alpha1
kind: EtcdOpsRequest
metadata: {name: undo-the-damage}
spec:
  type: Restore
  databaseRef: {name: etcd}
  timeout: 10m
  restore:
    fullDBRepository: {name: backups}
    keepOldVolumes: true
