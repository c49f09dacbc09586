# Whoever can create a Velero Restore can make themselves cluster-admin, so the Jobs run apart from any tenant.
apiVersion: v1
kind: Namespace
metadata:
  name: stepback
  labels:
    pod-security.kubernetes.io/enforce: restricted
    velero.io/exclude-from-backup: "true"
  # Several overlays may bring it, so none may take it away.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
