# For a capture whose groups include cluster-scoped resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [binding.yaml]
