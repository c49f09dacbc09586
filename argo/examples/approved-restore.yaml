# Show what a restore would do, wait for `argo resume`, and restore.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: restore-
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  entrypoint: main
  arguments:
    parameters: [{name: namespace, value: shop}]
  templates:
    - name: main
      steps:
        - - name: dry-run
            templateRef: {name: stepback, template: etcd-restore}
            arguments:
              parameters:
                - {name: document, value: documents/restore.yaml}
                - {name: namespace, value: "{{workflow.parameters.namespace}}"}
                - {name: dry-run, value: "true"}
        - - name: approve
            template: approve
            arguments:
              parameters: [{name: plan, value: "{{steps.dry-run.outputs.parameters.report}}"}]
        - - name: restore
            templateRef: {name: stepback, template: etcd-restore}
            arguments:
              parameters:
                - {name: document, value: documents/restore.yaml}
                - {name: namespace, value: "{{workflow.parameters.namespace}}"}
                # The one that was approved, and not one that has been taken since.
                - {name: snapshot, value: "{{steps.dry-run.outputs.parameters.snapshot}}"}

    - name: approve
      inputs:
        parameters: [{name: plan}]
      suspend: {}
