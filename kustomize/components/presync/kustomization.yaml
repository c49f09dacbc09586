# Makes the Job an Argo CD PreSync hook. Each sync makes a new Job, and so a new request.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # Hooks run before everything else is synced, so what the Job needs is a hook too, one wave earlier.
  - target: {labelSelector: velero.io/exclude-from-backup=true, kind: "ServiceAccount|ClusterRole|RoleBinding|ClusterRoleBinding|ConfigMap"}
    patch: |
      apiVersion: v1
      kind: any
      metadata:
        name: any
        annotations: {argocd.argoproj.io/hook: PreSync, argocd.argoproj.io/sync-wave: "-1"}
  - target: {kind: Job, name: stepback-.*}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: any
        annotations: {argocd.argoproj.io/hook: PreSync, argocd.argoproj.io/hook-delete-policy: BeforeHookCreation}
