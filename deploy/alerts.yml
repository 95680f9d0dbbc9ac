groups:
  - name: warmlane
    rules:
      # A router is known by its job's name, or else by the series that it used to have.
      - alert: WarmlaneDown
        expr: up{job="warmlane"} == 0 or (up == 0 and on (job, instance) max_over_time(warmlane_info[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} can't be scraped."

      # Service discovery drops a deleted pod, which then has no `up` at all.
      - alert: WarmlaneAbsent
        expr: absent(warmlane_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router is being scraped."

      # A router with no workers has no series for them.
      - alert: WarmlaneNoWorkerServing
        expr: max by (instance) (warmlane_info) unless on (instance) warmlane_worker_serving == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} has no worker in good standing."

      - alert: WarmlaneWorkerOut
        expr: avg_over_time(warmlane_worker_serving[5m]) < 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.url }} is out most of the time. GET /workers says why."

      - alert: WarmlaneWorkerEjected
        expr: increase(warmlane_ejections_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.url }} keeps failing requests that other workers serve. GET /workers says how."

      - alert: WarmlaneRequestsFailing
        expr: sum by (instance) (rate(warmlane_failures_total[5m])) > 0.02 * sum by (instance) (rate(warmlane_client_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Clients of {{ $labels.instance }} are seeing workers' failures despite retries."

      - alert: WarmlaneShedding
        expr: sum by (instance, cause) (rate(warmlane_refusals_total{cause=~"queue_full|queue_timeout|hold_full|buffer_full|no_worker"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} is refusing requests: {{ $labels.cause }}."

      # Set the seconds to your own objective.
      - alert: WarmlaneSlowFirstTokens
        expr: histogram_quantile(0.9, sum by (le) (rate(warmlane_ttft_seconds_bucket[10m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of streams wait over {{ $value | humanizeDuration }} for their first token."

      # Held requests are let in by bursts, so the count touches zero even in a long overload.
      - alert: WarmlaneOutOfKvRoom
        expr: quantile_over_time(0.5, warmlane_waiting_requests{reason="room"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sessions at {{ $labels.instance }} don't fit in the KV pools. Add workers or enlarge the pools."

      - alert: WarmlaneDroppingLogLines
        expr: rate(warmlane_log_lines_dropped_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} can't write its {{ $labels.log }} log, and is dropping lines."

      - alert: WarmlaneDiscoveryFailing
        expr: rate(warmlane_discovery_lookups_total{outcome="ok"}[5m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} can't look up {{ $labels.source }}, and its list of workers is growing old."

      - alert: WarmlaneNotSharing
        expr: warmlane_sharing_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} can't use Redis, and doesn't know what its replicas do."

      - alert: WarmlaneReloadFailed
        expr: increase(warmlane_reloads_total{outcome="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} kept its old settings, and may not start with the new."
