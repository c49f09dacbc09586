# One recovery. Change requestId for another.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -shop-recover
resources:
  - ../../bases/setup
  - ../../bases/recover
components:
  - ../../components/target
  - ../../components/request-id
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=shop
      - requestId=recover-2027-01-02
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-recover, namespace: stepback, files: [request.yaml]}
