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

      - alert: VguardCorruptOutput
        expr: vguard_warning{kind="corrupt_output"} == 1
        labels:
          severity: critical
        annotations:
          summary: vLLM on {{ $labels.instance }} gives corrupt answers, and vguard leaves it running
          description: "`vguard status` says what is wrong with them."

      - alert: VguardOutputWasCorrupt
        # Beside VguardRestarted, since clients got these answers with status 200 and may have kept them.
        expr: increase(vguard_restarts_total{cause="corrupt_output"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} gave corrupt answers until it was restarted
          description: "`vguard incidents last` has the time. Distrust the answers from just before it."

      - alert: VguardOutputSuspect
        expr: vguard_warning{kind="corrupted_requests"} == 1 or vguard_warning{kind="low_acceptance"} == 1
        labels:
          severity: warning
        annotations:
          summary: Some answers of vLLM on {{ $labels.instance }} may be wrong ({{ $labels.kind }})
          description: "`vguard status` has the figures."

      - alert: VguardOutputChanged
        expr: vguard_warning{kind="changed_output"} == 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: vLLM on {{ $labels.instance }} answers the canary differently than at first
          description: That is expected after an update of the weights.

      - alert: VguardOverloaded
        expr: vguard_warning{kind="overloaded"} == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} has more requests than it can serve
          description: "`vguard status` has the figures, and the setting that would help."

      - alert: VguardHostMemoryGrowing
        expr: vguard_warning{kind="host_memory_growing"} == 1
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} will run out of host memory if its growth goes on
          description: "`vguard status` has the time that is left."

      - alert: VguardNextStartNotReady
        # As long as the default --start-timeout. After a switch, a new spare takes as long as any start.
        expr: vguard_next_start_ready == 0 and ignoring (state) vguard_state{state="serving"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} has no standby or spare ready
          description: It serves, but the next failure costs a whole start. vguard's log says why.
