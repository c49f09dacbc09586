# A snapshot every hour, kept for a month, as an IAM role, to a store with a private CA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -data-hourly
resources:
  - ../../bases/setup
  - ../../bases/etcd-snapshot-cron
components:
  - ../../components/target
  - ../../components/irsa
  - ../../components/private-ca
images:
  - {name: stepback, newName: registry.example/stepback, newTag: 0.1.0}
generatorOptions:
  labels: {velero.io/exclude-from-backup: "true"}
configMapGenerator:
  - name: stepback-settings
    literals:
      - namespace=data
      - roleArn=arn:aws:iam::111122223333:role/etcd-backups
    options: {annotations: {config.kubernetes.io/local-config: "true"}}
  - {name: stepback-etcd-snapshot, namespace: stepback, files: [request.yaml]}
  - {name: stepback-ca, namespace: stepback, files: [ca.crt]}
