# For `promtool test rules`. Each check lists every alert that fires, so a stray one fails it too.
rule_files:
  - ../../configs/monitoring/alerts.yaml
evaluation_interval: 1m
tests:
  - name: a healthy day, a slow start and restarts on request are quiet
    interval: 1m
    input_series:
      - {series: 'up{job="v",instance="a"}', values: 1x120}
      - {series: 'up{job="other",instance="b"}', values: 0x120}
      - {series: 'vguard_info{job="v",instance="a",name="8000"}', values: 1x120}
      - {series: 'vguard_state{job="v",instance="a",state="serving"}', values: 0x24 1x96}
      - {series: 'vguard_state{job="v",instance="a",state="failed"}', values: 0x120}
      - {series: 'vguard_restarts_total{job="v",instance="a",cause="hang"}', values: 0x120}
      - {series: 'vguard_restarts_total{job="v",instance="a",cause="requested"}', values: 0x85 1 2 3x33}
      - {series: 'vguard_outage_seconds_total{job="v",instance="a"}', values: 0x85 60 120x34}
      - {series: 'vguard_degraded{job="v",instance="a"}', values: 0x120}
      - {series: 'vguard_hangs_unseen{job="v",instance="a"}', values: 0x120}
      - {series: 'vguard_warning{job="v",instance="a",kind="corrupt_output"}', values: 0x120}
      - {series: 'vguard_warning{job="v",instance="a",kind="overloaded"}', values: 0x40 1x7 0x72}
      - {series: 'vguard_warning{job="v",instance="a",kind="changed_output"}', values: 0x40 1x7 0x72}
      - {series: 'vguard_next_start_ready{job="v",instance="a"}', values: 0x64 1x20 0x35}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 2h
        exp_samples: []

  - name: one crash warns, clears, and leaves a reminder of the remedy
    interval: 1m
    input_series:
      - {series: 'vguard_restarts_total{instance="a",cause="gpu_oom"}', values: 0x9 1x80}
      - {series: 'vguard_outage_seconds_total{instance="a"}', values: 0x9 60 120 180x78}
      - {series: 'vguard_degraded{instance="a"}', values: 0x9 1x80}
    alert_rule_test:
      - alertname: VguardRestarted
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, cause: gpu_oom, severity: warning}
            exp_annotations:
              summary: vLLM on a was restarted after gpu_oom
              description: "`vguard incidents` has the evidence."
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples: [{labels: '{alertname="VguardRestarted"}', value: 1}]
      - {expr: *firing, eval_time: 60m, exp_samples: []}
      - {expr: *firing, eval_time: 71m, exp_samples: [{labels: '{alertname="VguardDegraded"}', value: 1}]}

  - name: the third restart in an hour is a loop, whatever the causes
    interval: 1m
    input_series:
      - {series: 'vguard_restarts_total{instance="a",cause="hang"}', values: 0x64 1x19 2x50}
      - {series: 'vguard_restarts_total{instance="a",cause="engine_bug"}', values: 0x104 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 103m, exp_samples: []}
      - {expr: *firing, eval_time: 122m, exp_samples: [{labels: '{alertname="VguardRestartLoop"}', value: 1}]}

  - name: an outage that lasts
    interval: 1m
    input_series:
      - {series: 'vguard_outage_seconds_total{instance="a"}', values: 0x9 60+60x20 1260x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - {expr: *firing, eval_time: 23m, exp_samples: [{labels: '{alertname="VguardOutage"}', value: 1}]}
      - {expr: *firing, eval_time: 35m, exp_samples: []}

  - name: a server that never comes up, though vguard is started again and again
    interval: 1m
    input_series:
      - {series: 'vguard_state{instance="a",state="serving"}', values: 0x9 stale _ 0x9 stale _ 0x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="VguardNotServing"}', value: 1}]}

  - name: a give-up
    interval: 1m
    input_series:
      - {series: 'up{job="v",instance="a"}', values: 1x9 0x120}
      - {series: 'vguard_info{job="v",instance="a",name="8000"}', values: 1x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 11m, exp_samples: []}
      - {expr: *firing, eval_time: 2h, exp_samples: [{labels: '{alertname="VguardGone"}', value: 1}]}

  - name: a launch whose hangs cannot be seen
    interval: 1m
    input_series:
      - {series: 'vguard_hangs_unseen{instance="a"}', values: 1x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 61m, exp_samples: [{labels: '{alertname="VguardHangsUnseen"}', value: 1}]}

  - name: each warning has its alert, which ends with it
    interval: 1m
    input_series:
      - {series: 'vguard_warning{instance="a",kind="corrupt_output"}', values: 0x9 1x19 0x10}
      - {series: 'vguard_warning{instance="a",kind="corrupted_requests"}', values: 0x9 1x19 0x10}
      - {series: 'vguard_warning{instance="a",kind="low_acceptance"}', values: 0x9 1x19 0x10}
      - {series: 'vguard_warning{instance="a",kind="changed_output"}', values: 0x9 1x19 0x10}
      - {series: 'vguard_warning{instance="a",kind="overloaded"}', values: 0x9 1x19 0x10}
      - {series: 'vguard_warning{instance="a",kind="host_memory_growing"}', values: 0x9 1x19 0x10}
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="VguardCorruptOutput",kind="corrupt_output"}', value: 1}
          - {labels: '{alertname="VguardOutputSuspect",kind="corrupted_requests"}', value: 1}
          - {labels: '{alertname="VguardOutputSuspect",kind="low_acceptance"}', value: 1}
          - {labels: '{alertname="VguardOutputChanged",kind="changed_output"}', value: 1}
          - {labels: '{alertname="VguardOverloaded",kind="overloaded"}', value: 1}
          - {labels: '{alertname="VguardHostMemoryGrowing",kind="host_memory_growing"}', value: 1}
      - {expr: *firing, eval_time: 31m, exp_samples: []}

  - name: a restart for corrupt answers
    interval: 1m
    input_series:
      - {series: 'vguard_restarts_total{instance="a",cause="corrupt_output"}', values: 0x9 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="VguardRestarted"}', value: 1}
          - {labels: '{alertname="VguardOutputWasCorrupt"}', value: 1}
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: a next start that never gets ready counts only beside its own vLLM, while that serves
    interval: 1m
    input_series:
      - {series: 'vguard_state{instance="a",state="serving"}', values: 0x19 1x100}
      - {series: 'vguard_next_start_ready{instance="a"}', values: 0x99 1x20}
      - {series: 'vguard_state{instance="b",state="serving"}', values: 1x120}
    promql_expr_test:
      - {expr: *firing, eval_time: 75m, exp_samples: []}
      - {expr: *firing, eval_time: 81m, exp_samples: [{labels: '{alertname="VguardNextStartNotReady"}', value: 1}]}
      - {expr: *firing, eval_time: 101m, exp_samples: []}
