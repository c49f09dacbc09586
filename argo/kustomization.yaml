# The WorkflowTemplate, with the rights of every operation. kustomize/examples/argo-workflows builds on it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workflow-template.yaml
  - executor.yaml
  - ../job-templates/access/capture
  - ../job-templates/access/verify
  - ../job-templates/access/recover
  - ../job-templates/access/etcd-snapshot
  - ../job-templates/access/etcd-restore
configurations: [images.yaml]
