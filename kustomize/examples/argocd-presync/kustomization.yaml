# A set before every sync of the Application that includes this. Apply bases/setup once beforehand.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -shop-presync
resources:
  - ../../bases/capture
components:
  - ../../components/target
  - ../../components/presync
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=shop
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-capture, namespace: stepback, files: [request.yaml]}
