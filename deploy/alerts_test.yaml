# promtool test rules deploy/alerts_test.yaml
# Instance a is in trouble, and the others only come close.
rule_files: [helm/opwire/files/alerts.yaml]
tests:
  - name: every replica goes down, one after the other
    interval: 1m
    input_series:
      - {series: 'up{job="opwire", instance="a"}', values: 0x30}
      - {series: 'up{job="opwire", instance="b"}', values: 1x19 0x10}
      - {series: 'up{job="another", instance="c"}', values: 0x30}
    alert_rule_test:
      - {alertname: OpwireReplicaDown, eval_time: 9m}
      - alertname: OpwireReplicaDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a}
            exp_annotations: {summary: a does not answer. Its log says if a GPU failed its check.}
      - {alertname: OpwireUnavailable, eval_time: 24m}
      - alertname: OpwireUnavailable
        eval_time: 26m
        exp_alerts: &unavailable
          - exp_labels: {severity: critical, job: opwire}
            exp_annotations: {summary: No server of opwire is up.}

  - name: no pod is scheduled
    interval: 1m
    input_series:
      - {series: 'up{job="another", instance="c"}', values: 1x10}
    alert_rule_test:
      - {alertname: OpwireUnavailable, eval_time: 6m, exp_alerts: *unavailable}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'opwire_cache_lookups_total{job="opwire", instance="a"}', values: 9 0 9 0 9 0+1x70}
      - {series: 'opwire_cache_lookups_total{job="opwire", instance="b", result="hit"}', values: 9 0 9 0x9}
      - {series: 'opwire_cache_lookups_total{job="opwire", instance="b", result="miss"}', values: 9 0 9 0x9}
    alert_rule_test:
      - alertname: OpwireRestarting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a}
            exp_annotations: {summary: a keeps restarting. Look for a lost GPU or a lack of memory.}
      - {alertname: OpwireRestarting, eval_time: 70m}

  - name: a first internal error, and a second
    interval: 1m
    input_series:
      - {series: 'opwire_requests_total{job="opwire", instance="a", code="INTERNAL"}', values: _x5 1x24 2x9}
      - {series: 'opwire_requests_total{job="opwire", instance="b", code="NOT_FOUND"}', values: 0+9x40}
    alert_rule_test:
      - alertname: OpwireInternalErrors
        eval_time: 6m
        exp_alerts: &internal
          - exp_labels: {severity: warning, job: opwire, instance: a}
            exp_annotations: {summary: a failed requests by its own fault. Its log has the cause.}
      - {alertname: OpwireInternalErrors, eval_time: 20m}
      - {alertname: OpwireInternalErrors, eval_time: 32m, exp_alerts: *internal}

  - name: a GPU hangs while the CPU works on
    interval: 1m
    input_series:
      - {series: 'opwire_queue_depth{job="opwire", instance="a", device="gpu:0"}', values: 3x20}
      - {series: 'opwire_queue_depth{job="opwire", instance="a", device="cpu"}', values: 3x20}
      - {series: 'opwire_queue_depth{job="opwire", instance="b", device="cpu"}', values: 0x20}
      - series: opwire_request_phase_seconds_count{job="opwire", instance="a", device="gpu:0", phase="compute"}
        values: 7x20
      - series: opwire_request_phase_seconds_count{job="opwire", instance="a", device="cpu", phase="compute"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: OpwireStuck, eval_time: 12m}
      - alertname: OpwireStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job: opwire, instance: a, device: "gpu:0"}
            exp_annotations: {summary: "Jobs wait for gpu:0 of a, and none succeeds."}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'opwire_requests_total{job="opwire", instance="a", code="OK"}', values: 0+90x20}
      - {series: 'opwire_requests_total{job="opwire", instance="a", code="RESOURCE_EXHAUSTED"}', values: 0+10x20}
      - {series: 'opwire_requests_total{job="opwire", instance="b", code="OK"}', values: 0+96x20}
      - {series: 'opwire_requests_total{job="opwire", instance="b", code="RESOURCE_EXHAUSTED"}', values: 0+4x20}
    alert_rule_test:
      - {alertname: OpwireOverloaded, eval_time: 9m}
      - alertname: OpwireOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a}
            exp_annotations: {summary: a has no room for 10% of requests.}

  - name: a slow queue, and slow computing behind a quick one
    interval: 1m
    input_series:
      - series: opwire_request_phase_seconds_bucket{job="opwire", instance="a", device="cpu", phase="queue", le="1"}
        values: 0+90x20
      - series: opwire_request_phase_seconds_bucket{job="opwire", instance="a", device="cpu", phase="queue", le="5"}
        values: 0+100x20
      - series: opwire_request_phase_seconds_bucket{job="opwire", instance="a", device="cpu", phase="queue", le="+Inf"}
        values: 0+100x20
      - series: opwire_request_phase_seconds_bucket{job="opwire", instance="b", device="cpu", phase="compute", le="5"}
        values: 0+100x20
      - series: opwire_request_phase_seconds_bucket{job="opwire", instance="b", device="cpu", phase="compute", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: OpwireSlowQueue, eval_time: 9m}
      - alertname: OpwireSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a, device: cpu}
            exp_annotations: {summary: Requests wait over a second for cpu of a.}

  - name: memory that is held, and memory that is only cached
    interval: 1m
    input_series:
      - {series: 'opwire_memory_limit_bytes{job="opwire", instance="a", device="cpu"}', values: 100x20}
      - {series: 'opwire_memory_bytes{job="opwire", instance="a", device="cpu", use="resident"}', values: 60x20}
      - {series: 'opwire_memory_bytes{job="opwire", instance="a", device="cpu", use="sessions"}', values: 10x20}
      - {series: 'opwire_memory_limit_bytes{job="opwire", instance="b", device="cpu"}', values: 100x20}
      - {series: 'opwire_memory_bytes{job="opwire", instance="b", device="cpu", use="resident"}', values: 60x20}
      - {series: 'opwire_memory_bytes{job="opwire", instance="b", device="cpu", use="cached"}', values: 40x20}
    alert_rule_test:
      - {alertname: OpwireMemoryHeld, eval_time: 14m}
      - alertname: OpwireMemoryHeld
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a, device: cpu}
            exp_annotations: {summary: Sessions hold 70% of the memory of cpu of a.}

  - name: bad tokens, and a server that drains
    interval: 1m
    input_series:
      - {series: 'opwire_refused_calls_total{job="opwire", instance="a", code="UNAUTHENTICATED"}', values: 0+60x20}
      - {series: 'opwire_refused_calls_total{job="opwire", instance="b", code="UNAUTHENTICATED"}', values: 0+5x20}
      - {series: 'opwire_refused_calls_total{job="opwire", instance="c", code="UNAVAILABLE"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: OpwireRefusingCalls, eval_time: 9m}
      - alertname: OpwireRefusingCalls
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a, code: UNAUTHENTICATED}
            exp_annotations: {summary: a keeps refusing calls with UNAUTHENTICATED.}

  - name: a token file with an invalid line, and one that was read while being written
    interval: 1m
    input_series:
      - {series: 'opwire_token_file_invalid_lines{job="opwire", instance="a"}', values: 1x5}
      - {series: 'opwire_token_file_invalid_lines{job="opwire", instance="b"}', values: 0 0 0 1 0 0}
    alert_rule_test:
      - {alertname: OpwireInvalidTokenFile, eval_time: 1m}
      - alertname: OpwireInvalidTokenFile
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: opwire, instance: a}
            exp_annotations: {summary: a ignores lines of its token file. Its log says which.}
