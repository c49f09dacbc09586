# One restore, whose old volumes are kept for a rollback.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -data-restore
resources:
  - ../../bases/setup
  - ../../bases/etcd-restore
components:
  - ../../components/target
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=data
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-etcd-restore, namespace: stepback, files: [request.yaml]}
