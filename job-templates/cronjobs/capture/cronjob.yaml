# Each tick is one request, whose id is its Job's UID, however many pods that takes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: stepback-capture
  namespace: stepback
  labels: {velero.io/exclude-from-backup: "true"}
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    metadata:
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
          serviceAccountName: stepback-capture
          restartPolicy: Never
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: stepback
              image: stepback
              args: [capture]
              env:
                - {name: STEPBACK_NAMESPACE, value: my-app}
                - {name: STEPBACK_SPEC, value: /etc/stepback/request.yaml}
              resources:
                requests: {cpu: 50m, memory: 64Mi}
                limits: {memory: 512Mi}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: request, mountPath: /etc/stepback, readOnly: true}
          volumes:
            - {name: request, configMap: {name: stepback-capture}}
