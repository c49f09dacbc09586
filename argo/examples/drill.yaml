# Every night: recovers the newest set into a namespace of its own, waits for the document's gates, and cleans up.
# The application runs there with its real settings, so keep it from whatever a second copy must not reach.
apiVersion: argoproj.io/v1alpha1
kind: CronWorkflow
metadata:
  name: stepback-drill
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  schedules: ["0 4 * * *"]
  timezone: Etc/UTC
  concurrencyPolicy: Forbid
  workflowSpec:
    entrypoint: main
    onExit: clean-up
    arguments:
      parameters: [{name: namespace, value: shop}]
    templates:
      - name: main
        steps:
          - - {name: namespace, template: create-namespace}
          - - {name: rights, template: rights}
          - - name: recover
              templateRef: {name: stepback, template: recover}
              arguments:
                parameters:
                  - {name: document, value: documents/protection.yaml}
                  - {name: namespace, value: "{{workflow.parameters.namespace}}"}
                  - {name: into-namespace, value: stepback-drill}
                  - {name: request-id, value: "{{workflow.name}}"}

      - name: clean-up
        steps:
          - - {name: delete, template: delete-namespace}

      - name: create-namespace
        serviceAccountName: stepback-drill
        securityContext: &restricted {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
        podSpecPatch: &executor |
          initContainers:
            - {name: init, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}
          containers:
            - {name: main, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}
        resource:
          action: apply
          manifest: &namespace |
            apiVersion: v1
            kind: Namespace
            metadata: {name: stepback-drill}

      - name: delete-namespace
        serviceAccountName: stepback-drill
        securityContext: *restricted
        podSpecPatch: *executor
        resource: {action: delete, manifest: *namespace}

      - name: rights
        serviceAccountName: stepback-drill
        securityContext: *restricted
        podSpecPatch: *executor
        resource:
          action: apply
          manifest: |
            apiVersion: rbac.authorization.k8s.io/v1
            kind: RoleBinding
            metadata: {name: stepback-drill, namespace: stepback-drill}
            roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-recover-target}
            subjects: [{kind: ServiceAccount, name: stepback-recover, namespace: stepback}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepback-drill
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
---
# It can delete no other namespace, and hand out no other role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stepback-drill
  labels: {velero.io/exclude-from-backup: "true"}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [stepback-drill], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], resourceNames: [stepback-drill], verbs: [get, patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [stepback-recover-target], verbs: [bind]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stepback-drill
  labels: {velero.io/exclude-from-backup: "true"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepback-drill}
subjects: [{kind: ServiceAccount, name: stepback-drill, namespace: stepback}]
