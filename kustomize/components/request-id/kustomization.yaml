# Takes the request id from `requestId` in the overlay's ConfigMap `stepback-settings`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: stepback-settings, fieldPath: data.requestId}
    targets:
      - select: {kind: Job, name: stepback-.*}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=STEPBACK_REQUEST_ID].value"]
        options: {create: true}
