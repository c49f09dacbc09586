# For Velero as OADP installs it on OpenShift.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RoleBinding, namespace: velero, name: stepback-.*}
    patch: |
      - {op: replace, path: /metadata/namespace, value: openshift-adp}
  - target: {kind: Job, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: STEPBACK_VELERO_NAMESPACE, value: openshift-adp}}
  - target: {kind: CronJob, name: stepback-.*}
    patch: |
      - {op: add, path: /spec/jobTemplate/spec/template/spec/containers/0/env/-, value: {name: STEPBACK_VELERO_NAMESPACE, value: openshift-adp}}
