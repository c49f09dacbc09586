apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../job-templates/access/etcd-restore
  - ../../../job-templates/jobs/release
