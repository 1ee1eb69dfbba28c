# Prometheus rules for vguard's /metrics. None is about GPU memory: for vLLM, a nearly full GPU is the healthy state.
groups:
  - name: vguard
    rules:
      - alert: VguardGone
        # vguard exits when it gives up, so this is how a give-up looks from outside.
        expr: up == 0 and on (job, instance) max_over_time(vguard_info[7d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: vguard on {{ $labels.instance }} does not answer
          description: It gave up, was stopped, or its node is down. `vguard status` there tells which.

      - alert: VguardOutage
        # Not the state: a restart may pass through several.
        expr: rate(vguard_outage_seconds_total[2m]) > 0.5
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: vLLM on {{ $labels.instance }} stopped serving and is not back
          description: vguard is still trying. `vguard status` shows the cause and what it waits for.

      - alert: VguardNotServing
        # Over a window, so that it also fires when vguard itself is started again and again.
        expr: max_over_time(vguard_state{state="serving"}[10m]) == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} has not served for half an hour
          description: A large model may still be loading. `vguard status` shows the stage.

      - alert: VguardRestartLoop
        expr: sum without (cause) (increase(vguard_restarts_total{cause!="requested"}[1h])) > 2.5
        labels:
          severity: critical
        annotations:
          summary: vLLM on {{ $labels.instance }} was restarted three times or more within an hour
          description: "`vguard incidents` lists the causes."

      - alert: VguardRestarted
        expr: increase(vguard_restarts_total{cause!="requested"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} was restarted after {{ $labels.cause }}
          description: "`vguard incidents` has the evidence."

      - alert: VguardDegraded
        expr: vguard_degraded == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} runs with settings that vguard changed
          description: "`vguard status` lists them. Adopt them in the command, or drop them with `vguard reset`."

      - alert: VguardHangsUnseen
        expr: vguard_hangs_unseen == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: vguard on {{ $labels.instance }} would not notice a hang
          description: "`vguard status` says why."
