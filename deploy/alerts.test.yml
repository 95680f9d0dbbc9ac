# promtool test rules deploy/alerts.test.yml
# The router `a` has the trouble, and `b` comes near it.
rule_files: [alerts.yml]

tests:
  - name: a dead router is found under any job's name, and other dead targets are not
    interval: 1m
    input_series:
      - series: 'up{instance="a", job="kubernetes-pods"}'
        values: 1 1 0x120
      - series: 'up{instance="b", job="kubernetes-pods"}'
        values: 1 1 0x120
      - series: 'warmlane_info{instance="a", job="kubernetes-pods"}'
        values: 1 1 stale
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDown", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDown", alertstate="firing"})
        eval_time: 2h
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: a router that never started is found by its job's name
    interval: 1m
    input_series:
      - series: 'up{instance="a", job="warmlane"}'
        values: 0x5
      - series: 'up{instance="b", job="warmlane"}'
        values: 1x5
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: the last router leaves service discovery
    interval: 1m
    input_series:
      - series: 'warmlane_info{instance="a"}'
        values: 1 1 stale
      - series: 'warmlane_info{instance="b"}'
        values: 1x5 stale
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneAbsent", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="WarmlaneAbsent", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a router has no workers at all
    interval: 1m
    input_series:
      - series: 'warmlane_info{instance="a"}'
        values: 1x5
      - series: 'warmlane_info{instance="b"}'
        values: 1x5
      - series: 'warmlane_worker_serving{instance="b", worker="0"}'
        values: 0x5
      - series: 'warmlane_worker_serving{instance="b", worker="1"}'
        values: 1x5
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneNoWorkerServing", alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: all its workers are out
    interval: 1m
    input_series:
      - series: 'warmlane_info{instance="a"}'
        values: 1x5
      - series: 'warmlane_worker_serving{instance="a", worker="0"}'
        values: 1 1 0x3
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneNoWorkerServing", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="WarmlaneNoWorkerServing", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: a worker is out but for a moment
    interval: 1m
    input_series:
      - series: 'warmlane_worker_serving{instance="a"}'
        values: 0x5 1 0x5
      - series: 'warmlane_worker_serving{instance="b"}'
        values: 1x5 0 1x5
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneWorkerOut", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: a worker is ejected again
    interval: 1m
    input_series:
      - series: 'warmlane_ejections_total{instance="a"}'
        values: 0x5 1x5 2x5
      - series: 'warmlane_ejections_total{instance="b"}'
        values: 0x5 1x11
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneWorkerEjected", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: a twentieth of requests fail
    interval: 1m
    input_series:
      - series: 'warmlane_failures_total{instance="a"}'
        values: 0+5x15
      - series: 'warmlane_failures_total{instance="b"}'
        values: 0+1x15
      - series: 'warmlane_client_requests_total{instance="a"}'
        values: 0+100x15
      - series: 'warmlane_client_requests_total{instance="b"}'
        values: 0+100x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneRequestsFailing", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: requests are shed, which a wrong key is not
    interval: 1m
    input_series:
      - series: 'warmlane_refusals_total{instance="a", cause="hold_full"}'
        values: 0+1x15
      - series: 'warmlane_refusals_total{instance="b", cause="unauthorized"}'
        values: 0+9x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneShedding", alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: first tokens become slow
    interval: 1m
    input_series:
      - series: 'warmlane_ttft_seconds_bucket{le="20"}'
        values: 0+10x15 155+5x25
      - series: 'warmlane_ttft_seconds_bucket{le="35"}'
        values: 0+10x41
      - series: 'warmlane_ttft_seconds_bucket{le="+Inf"}'
        values: 0+10x41
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneSlowFirstTokens", alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="WarmlaneSlowFirstTokens", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a lack of room outlasts single zeros, and single waits are none
    interval: 1m
    input_series:
      - series: 'warmlane_waiting_requests{instance="a", reason="room"}'
        values: 9 9 9 0 9 9 9 0 9 9 9 0 0x9
      - series: 'warmlane_waiting_requests{instance="b", reason="room"}'
        values: 0 0 0 9 0 0 0 9 0 0 0 9 0x9
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneOutOfKvRoom", alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="WarmlaneOutOfKvRoom", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="WarmlaneOutOfKvRoom", alertstate="firing"})
        eval_time: 15m
        exp_samples: []

  - name: a log is blocked
    interval: 1m
    input_series:
      - series: 'warmlane_log_lines_dropped_total{instance="a"}'
        values: 0+9x15
      - series: 'warmlane_log_lines_dropped_total{instance="b"}'
        values: 0 9x14
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDroppingLogLines", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: look-ups stop succeeding
    interval: 1m
    input_series:
      - series: 'warmlane_discovery_lookups_total{instance="a", outcome="ok"}'
        values: 0x15
      - series: 'warmlane_discovery_lookups_total{instance="b", outcome="ok"}'
        values: 0+12x15
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneDiscoveryFailing", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: Redis is out of reach
    interval: 1m
    input_series:
      - series: 'warmlane_sharing_up{instance="a"}'
        values: 1 0x5
      - series: 'warmlane_sharing_up{instance="b"}'
        values: 1 1 1 0 1 1
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneNotSharing", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - name: a reload fails
    interval: 1m
    input_series:
      - series: 'warmlane_reloads_total{instance="a", outcome="error"}'
        values: 0 0 1x5
      - series: 'warmlane_reloads_total{instance="b", outcome="ok"}'
        values: 0 0 1x5
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="WarmlaneReloadFailed", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertname="WarmlaneReloadFailed", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="a"}', value: 1}]
