# A set before each release: change requestId along with the application, whose Kustomization dependsOn this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -shop-release
resources:
  - ../../bases/setup
  - ../../bases/capture
components:
  - ../../components/target
  - ../../components/flux
  - ../../components/request-id
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=shop
      - requestId=before-v2
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-capture, namespace: stepback, files: [request.yaml]}
