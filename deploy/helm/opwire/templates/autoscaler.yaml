{{- if .Values.autoscaling.enabled }}
{{- $queue := printf `{job="%s", phase="queue"}[2m]` (include "opwire.job" .) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "opwire.name" . }}
  {{- include "opwire.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "opwire.name" . }}
  {{- with .Values.autoscaling }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml .behavior | nindent 8 }}
  triggers:
    - type: prometheus
      # The query is already a mean, so it must not be divided among the replicas.
      metricType: Value
      metadata:
        serverAddress: {{ quote .prometheusUrl }}
        threshold: {{ toJson .queueSeconds | quote }}
        query: >-
          sum(rate(opwire_request_phase_seconds_sum{{ $queue }}))
          / (sum(rate(opwire_request_phase_seconds_count{{ $queue }})) > 0)
          or vector(0)
  {{- end }}
{{- end }}
