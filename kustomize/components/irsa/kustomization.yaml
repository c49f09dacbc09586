# Runs the Jobs as the IAM role that `roleArn` in the overlay's ConfigMap `stepback-settings` names.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: stepback-settings, fieldPath: data.roleArn}
    targets:
      - select: {kind: ServiceAccount, name: stepback-.*}
        fieldPaths: ["metadata.annotations.[eks.amazonaws.com/role-arn]"]
        options: {create: true}
# The projected token is readable by the pod's group only.
patches:
  - target: {kind: Job, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/template/spec/securityContext/fsGroup, value: 65532}
  - target: {kind: CronJob, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/jobTemplate/spec/template/spec/securityContext/fsGroup, value: 65532}
