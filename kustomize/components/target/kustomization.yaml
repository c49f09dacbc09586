# Points the Jobs and their rights at the namespace that the overlay's ConfigMap `stepback-settings` names.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: stepback-settings, fieldPath: data.namespace}
    targets:
      - select: {kind: RoleBinding, namespace: my-app}
        fieldPaths: [metadata.namespace]
      - select: {kind: Job, name: stepback-.*}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=STEPBACK_NAMESPACE].value"]
      - select: {kind: CronJob, name: stepback-.*}
        fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.0.env.[name=STEPBACK_NAMESPACE].value"]
