# One restore, in the Kustomization that manages the database. It suspends that Kustomization while it works.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -data-flux
resources:
  - ../../bases/setup
  - ../../bases/etcd-restore
components:
  - ../../components/target
  - ../../components/flux
  - ../../components/pause-flux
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
