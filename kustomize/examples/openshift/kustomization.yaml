# A set every night with OADP, of cluster-scoped objects too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -shop-oadp
resources:
  - ../../bases/setup
  - ../../bases/capture-cron
components:
  - ../../components/target
  - ../../components/oadp
  - ../../components/cluster-scope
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
