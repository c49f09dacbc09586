# Recovers a set of protection.yaml over the running application, and overwrites what has changed since.
apiVersion: ramendr.openshift.io/v1alpha1
kind: VolumeReplicationGroup
metadata: {name: shop}
spec:
  kubeObjectProtection:
    recoverOrder:
      - {backupName: config, existingResourcePolicy: update}
      - {backupName: everything, excludedResources: [ConfigMap, Secret], existingResourcePolicy: update}
