# One template for each operation. `document` is a ConfigMap in this namespace, as name or name/key.
#
# A capture's and a snapshot's request id is new for each step of each Workflow, and the same for that step's retries.
# A restore's is its document's name, and a recovery's must be given, because `argo resubmit` makes a new Workflow.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: stepback
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  templates:
    - name: capture
      serviceAccountName: stepback-capture
      inputs: &takes-a-backup
        parameters:
          - &document {name: document}
          - &namespace {name: namespace}
          - {name: request-id, default: "{{workflow.uid}}-{{node.name}}"}
          - &set {name: set, default: ""}
          - &snapshot {name: snapshot, default: ""}
          - &into-namespace {name: into-namespace, default: ""}
          - &velero-namespace {name: velero-namespace, default: ""}
          - &dry-run {name: dry-run, default: "false"}
      outputs: &outputs
        parameters:
          - {name: outcome, valueFrom: {path: /outputs/outcome, default: Interrupted}}
          - {name: set, valueFrom: {path: /outputs/set, default: ""}}
          - {name: snapshot, valueFrom: {path: /outputs/snapshot, default: ""}}
          - {name: report, valueFrom: {path: /outputs/report.json, default: "{}"}}
      # A pod that was deleted is an Error, and may have no exit code.
      retryStrategy: &retries
        limit: "6"
        retryPolicy: Always
        expression: lastRetry.status == "Error" || asInt(lastRetry.exitCode) in [-1, 75, 137, 143]
        backoff: {duration: 2s, factor: "2", cap: 2m}
      synchronization: &mutex
        mutexes: [{name: "stepback-{{inputs.parameters.namespace}}"}]
      metadata: &metadata
        labels: {velero.io/exclude-from-backup: "true"}
        annotations: {sidecar.istio.io/inject: "false", linkerd.io/inject: disabled}
      securityContext: &restricted {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      # Argo's own two containers must pass the `restricted` level too.
      podSpecPatch: &executor |
        initContainers:
          - {name: init, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}
        containers:
          - {name: wait, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}
      volumes: &volumes [{name: outputs, emptyDir: {}}]
      container:
        args: [capture]
        image: &image stepback
        command: &command [/usr/local/bin/stepback]
        env: &env
          - {name: STEPBACK_SPEC_CONFIGMAP, value: "{{inputs.parameters.document}}"}
          - {name: STEPBACK_NAMESPACE, value: "{{inputs.parameters.namespace}}"}
          - {name: STEPBACK_REQUEST_ID, value: "{{inputs.parameters.request-id}}"}
          - {name: STEPBACK_SET, value: "{{inputs.parameters.set}}"}
          - {name: STEPBACK_SNAPSHOT, value: "{{inputs.parameters.snapshot}}"}
          - {name: STEPBACK_INTO_NAMESPACE, value: "{{inputs.parameters.into-namespace}}"}
          - {name: STEPBACK_VELERO_NAMESPACE, value: "{{inputs.parameters.velero-namespace}}"}
          - {name: STEPBACK_DRY_RUN, value: "{{inputs.parameters.dry-run}}"}
          - {name: STEPBACK_OUTPUTS, value: /outputs}
          - {name: TMPDIR, value: /outputs}
        resources: &resources
          requests: {cpu: 50m, memory: 64Mi}
          limits: {memory: 512Mi}
        securityContext: &unprivileged
          {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts: &mounts [{name: outputs, mountPath: /outputs}]

    - name: verify
      serviceAccountName: stepback-verify
      inputs: *takes-a-backup
      outputs: *outputs
      retryStrategy: *retries
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [verify]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts

    - name: etcd-snapshot
      serviceAccountName: stepback-etcd-snapshot
      inputs: *takes-a-backup
      outputs: *outputs
      retryStrategy: *retries
      synchronization: *mutex
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [etcd-snapshot]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts

    - name: recover
      serviceAccountName: stepback-recover
      inputs:
        parameters:
          [*document, *namespace, {name: request-id}, *set, *snapshot, *into-namespace, *velero-namespace, *dry-run]
      outputs: *outputs
      retryStrategy: *retries
      synchronization: *mutex
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [recover]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts

    - name: etcd-restore
      serviceAccountName: stepback-etcd-restore
      inputs: &follows-its-document
        parameters:
          [*document, *namespace, {name: request-id, default: ""}, *set, *snapshot, *into-namespace, *velero-namespace,
           *dry-run]
      outputs: *outputs
      retryStrategy: *retries
      synchronization: *mutex
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [etcd-restore]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts

    - name: etcd-rollback
      serviceAccountName: stepback-etcd-restore
      inputs: *follows-its-document
      outputs: *outputs
      retryStrategy: *retries
      synchronization: *mutex
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [etcd-rollback]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts

    - name: release
      serviceAccountName: stepback-etcd-restore
      inputs: *follows-its-document
      outputs: *outputs
      retryStrategy: *retries
      synchronization: *mutex
      metadata: *metadata
      securityContext: *restricted
      podSpecPatch: *executor
      volumes: *volumes
      container:
        args: [release]
        image: *image
        command: *command
        env: *env
        resources: *resources
        securityContext: *unprivileged
        volumeMounts: *mounts
