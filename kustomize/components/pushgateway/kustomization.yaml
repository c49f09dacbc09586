# Pushes metrics to the URL that `pushgateway` in the overlay's ConfigMap `stepback-settings` has.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: stepback-settings, fieldPath: data.pushgateway}
    targets:
      - select: {kind: Job, name: stepback-.*}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=STEPBACK_PUSHGATEWAY].value"]
        options: {create: true}
      - select: {kind: CronJob, name: stepback-.*}
        fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.0.env.[name=STEPBACK_PUSHGATEWAY].value"]
        options: {create: true}
