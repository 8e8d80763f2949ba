# Shared by the chart and Compose. The chart replaces the job's name, so every selector must have it.
groups:
  - name: opwire
    rules:
      - alert: OpwireUnavailable
        expr: absent(up{job="opwire"}) or max by (job) (up{job="opwire"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.job }} is up.

      - alert: OpwireReplicaDown
        expr: up{job="opwire"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its log says if a GPU failed its check."

      - alert: OpwireRestarting
        expr: max by (job, instance) (resets(opwire_cache_lookups_total{job="opwire"}[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Look for a lost GPU or a lack of memory."

      # A series appears with its first error, which increase() alone would miss.
      - alert: OpwireInternalErrors
        expr: |
          sum by (job, instance) (
            increase(opwire_requests_total{job="opwire", code="INTERNAL"}[10m]) > 0
            or
            (
              opwire_requests_total{job="opwire", code="INTERNAL"} > 0
              unless opwire_requests_total{job="opwire", code="INTERNAL"} offset 10m
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed requests by its own fault. Its log has the cause."

      # Longer than the default --max-job-time, so that one long job does not count.
      - alert: OpwireStuck
        expr: |
          max by (job, instance, device) (opwire_queue_depth{job="opwire"}) > 0
          unless
          sum by (job, instance, device) (
            rate(opwire_request_phase_seconds_count{job="opwire", phase="compute"}[5m])
          ) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait for {{ $labels.device }} of {{ $labels.instance }}, and none succeeds.

      - alert: OpwireOverloaded
        expr: |
          sum by (job, instance) (rate(opwire_requests_total{job="opwire", code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (job, instance) (rate(opwire_requests_total{job="opwire"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for {{ $value | humanizePercentage }} of requests."

      - alert: OpwireSlowQueue
        expr: |
          histogram_quantile(0.95, sum by (job, instance, device, le) (
            rate(opwire_request_phase_seconds_bucket{job="opwire", phase="queue"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over a second for {{ $labels.device }} of {{ $labels.instance }}.

      # The other uses come back by themselves. One client alone can reach about 70%.
      - alert: OpwireMemoryHeld
        expr: |
          sum by (job, instance, device) (opwire_memory_bytes{job="opwire", use=~"resident|sessions"})
          / sum by (job, instance, device) (opwire_memory_limit_bytes{job="opwire"}) > 0.65
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Sessions hold {{ $value | humanizePercentage }} of the memory of {{ $labels.device }}
            of {{ $labels.instance }}.

      - alert: OpwireRefusingCalls
        expr: |
          sum by (job, instance, code) (
            rate(opwire_refused_calls_total{job="opwire", code!="UNAVAILABLE"}[5m])
          ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls with {{ $labels.code }}."

      - alert: OpwireInvalidTokenFile
        expr: opwire_token_file_invalid_lines{job="opwire"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ignores lines of its token file. Its log says which."
