# Example Prometheus rules. They expect a scrape job like this one, with a token from
# `wake-daemon token create --metrics`:
#
#   scrape_configs:
#     - job_name: wake-daemon
#       authorization: {credentials_file: /etc/prometheus/wake-daemon.token}
#       static_configs: [{targets: ["127.0.0.1:8377"]}]

groups:
  - name: wake-daemon
    rules:
      - alert: WakeDaemonDown
        expr: up{job="wake-daemon"} == 0 or absent(up{job="wake-daemon"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: wake-daemon does not answer. Mail is kept while it is down.

      - alert: WakeDaemonNotReady
        expr: wake_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A store is away, or a loop is stuck. Run `wake-daemon doctor`.

      - alert: WakeDaemonBehind
        expr: wake_lag_rows > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} log rows are still to be read."

      - alert: WakeWaitingTooLong
        expr: max by (agent) (wake_queue_age_seconds{hold!~"paused|processing"}) > 1800
        labels: {severity: warning}
        annotations:
          summary: >-
            A wake has waited {{ $value | humanizeDuration }}.
            Run `wake-daemon why {{ $labels.agent }}`.

      - alert: WakeDead
        expr: max by (agent) (wake_dead) > 0
        labels: {severity: warning}
        annotations:
          summary: A wake for {{ $labels.agent }} was given up on. Run `wake-daemon dead list`.

      - alert: WakeAttemptsFailing
        expr: sum by (adapter, reason) (rate(wake_attempts_total{result=~"retry|unknown"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Attempts by {{ $labels.adapter }} keep failing: {{ $labels.reason }}."

      - alert: WakeOverBudget
        expr: wake_alerts{kind="budget"} > 0
        labels: {severity: warning}
        annotations:
          summary: Agents may be waking each other in a loop. Run `wake-daemon status`.
