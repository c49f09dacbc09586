# yaml-language-server: $schema=../../../docs/schemas/volumereplicationgroup.json
apiVersion: ramendr.openshift.io/v1alpha1
kind: VolumeReplicationGroup
metadata: {name: shop}
spec:
  kubeObjectProtection:
    captureOrder:
      - {name: config, includedResources: [ConfigMap, Secret]}
      - {name: everything}
    recoverOrder:
      - {backupName: config}
      - {backupName: everything, excludedResources: [ConfigMap, Secret]}
