# Capture, upgrade, and recover that very set if the upgrade fails. Replace the template `upgrade` with your own.
# The recovery's document has `existingResourcePolicy: update`, which puts back what the upgrade has changed.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: upgrade-
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  entrypoint: main
  arguments:
    parameters: [{name: namespace, value: shop}]
  templates:
    - name: main
      steps:
        - - name: capture
            templateRef: {name: stepback, template: capture}
            arguments:
              parameters:
                - {name: document, value: documents/protection.yaml}
                - {name: namespace, value: "{{workflow.parameters.namespace}}"}
        - - {name: upgrade, template: upgrade, continueOn: {failed: true, error: true}}
        - - name: recover
            when: "{{steps.upgrade.status}} != Succeeded"
            templateRef: {name: stepback, template: recover}
            arguments:
              parameters:
                - {name: document, value: documents/undo-upgrade.yaml}
                - {name: namespace, value: "{{workflow.parameters.namespace}}"}
                - {name: set, value: "{{steps.capture.outputs.parameters.set}}"}
                - {name: request-id, value: "undo-{{workflow.uid}}"}

    # A stand-in that waits until it is resumed, or failed with `argo stop --node-field-selector displayName=upgrade`.
    - name: upgrade
      suspend: {}
