# An Application whose path includes kustomize/examples/argocd-presync or argocd-restore, beside the workload itself.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: data, namespace: argocd}
spec:
  project: default
  source: {repoURL: https://git.example/platform.git, path: data, targetRevision: main}
  destination: {server: https://kubernetes.default.svc}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
