# Trusts `ca.crt` from the overlay's ConfigMap `stepback-ca` for S3, beside the public roots.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Job, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: ca, configMap: {name: stepback-ca}}}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: ca, mountPath: /etc/stepback-ca, readOnly: true}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: AWS_CA_BUNDLE, value: /etc/stepback-ca/ca.crt}}
  - target: {kind: CronJob, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/jobTemplate/spec/template/spec/volumes/-, value: {name: ca, configMap: {name: stepback-ca}}}
      - {op: add, path: /spec/jobTemplate/spec/template/spec/containers/0/volumeMounts/-, value: {name: ca, mountPath: /etc/stepback-ca, readOnly: true}}
      - {op: add, path: /spec/jobTemplate/spec/template/spec/containers/0/env/-, value: {name: AWS_CA_BUNDLE, value: /etc/stepback-ca/ca.crt}}
