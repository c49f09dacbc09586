# The WorkflowTemplate for one namespace, and the documents that the Workflows in argo/examples name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/setup
  - ../../../argo
components:
  - ../../components/target
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
  disableNameSuffixHash: true
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=shop
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: documents, namespace: stepback, files: [protection.yaml, undo-upgrade.yaml, snapshot.yaml, restore.yaml]}
