# A set every night, verified again every week.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -shop-nightly
resources:
  - ../../bases/setup
  - ../../bases/capture-cron
  - ../../bases/verify-cron
components:
  - ../../components/target
  - ../../components/pushgateway
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=shop
      - pushgateway=http://pushgateway.monitoring:9091
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-capture, namespace: stepback, files: [request.yaml]}
  - {name: stepback-verify, namespace: stepback, files: [request.yaml]}
