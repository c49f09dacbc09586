# Not part of the overlay: the two Kustomizations that make Flux finish the capture before it applies a release.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: shop-backup, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: platform}
  path: kustomize/examples/flux-backup
  interval: 10m
  prune: true
  wait: true
  timeout: 30m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: shop, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: platform}
  path: shop
  interval: 10m
  prune: true
  dependsOn: [{name: shop-backup}]
