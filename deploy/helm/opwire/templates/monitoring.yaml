{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "opwire.name" . }}
  {{- include "opwire.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "opwire.selector" . | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "opwire.job" . | quote }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- $job := printf `job="%s"` (include "opwire.job" .) }}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace `job="opwire"` $job | fromYaml }}
{{- /* Alertmanager routes by namespace, which some of the expressions drop. */}}
{{- range $alerts.groups }}
  {{- range .rules }}{{ $_ := set .labels "namespace" $.Release.Namespace }}{{ end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "opwire.name" . }}
  {{- include "opwire.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "opwire.name" . }}-dashboard
  {{- include "opwire.metadata" . | nindent 2 }}
    {{- with .Values.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  opwire.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
