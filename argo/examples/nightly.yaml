# Every night: a set, which is then verified, and a snapshot.
apiVersion: argoproj.io/v1alpha1
kind: CronWorkflow
metadata:
  name: stepback-nightly
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  schedules: ["0 2 * * *"]
  timezone: Etc/UTC
  concurrencyPolicy: Forbid
  workflowSpec:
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
          - - name: verify
              templateRef: {name: stepback, template: verify}
              arguments:
                parameters:
                  - {name: document, value: documents/protection.yaml}
                  - {name: namespace, value: "{{workflow.parameters.namespace}}"}
                  - {name: set, value: "{{steps.capture.outputs.parameters.set}}"}
          - - name: snapshot
              templateRef: {name: stepback, template: etcd-snapshot}
              arguments:
                parameters:
                  - {name: document, value: documents/snapshot.yaml}
                  - {name: namespace, value: "{{workflow.parameters.namespace}}"}
