# Lets etcd-restore pause what manages the database in flux-system.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [binding.yaml]
