# A Job's template cannot change, so Argo CD is told to make the Job again when its image or its document does.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Job, name: stepback-.*}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: any
        annotations: {argocd.argoproj.io/sync-options: "Force=true,Replace=true"}
