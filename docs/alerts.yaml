# Prometheus rules for the metrics that --pushgateway sends. Scrape the Pushgateway with honor_labels.
groups:
  - name: stepback
    rules:
      - alert: StepbackBackupOverdue
        # Two missed runs of a nightly CronJob, and an hour to spare.
        expr: time() - stepback_last_success_timestamp_seconds{operation=~"capture|etcd-snapshot"} > 49 * 3600
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.operation }} of {{ $labels.target_namespace }}/{{ $labels.target }} for two days"
      - alert: StepbackRunFailed
        expr: stepback_last_run_succeeded == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The last {{ $labels.operation }} of {{ $labels.target_namespace }}/{{ $labels.target }} did not succeed"
