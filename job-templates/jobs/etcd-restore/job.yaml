# The request id is the document's name, so this restores once, however often the Job is made again.
apiVersion: batch/v1
kind: Job
metadata:
  name: stepback-etcd-restore
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      # 1 and 2 would only fail again. 75 and signals are retried.
      - {action: FailJob, onExitCodes: {containerName: stepback, operator: In, values: [1, 2]}}
  template:
    metadata:
      labels: {velero.io/exclude-from-backup: "true"}
      annotations: {sidecar.istio.io/inject: "false", linkerd.io/inject: disabled}
    spec:
      serviceAccountName: stepback-etcd-restore
      restartPolicy: Never
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: stepback
          image: stepback
          args: [etcd-restore]
          env:
            - {name: STEPBACK_NAMESPACE, value: my-app}
            - {name: STEPBACK_SPEC, value: /etc/stepback/request.yaml}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: request, mountPath: /etc/stepback, readOnly: true}
            # For a dry run, which compares the snapshot with the live data.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: request, configMap: {name: stepback-etcd-restore}}
        - {name: scratch, emptyDir: {}}
