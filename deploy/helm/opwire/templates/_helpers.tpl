{{/* Short enough to leave room for "-headless" in a DNS label. */}}
{{- define "opwire.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "opwire.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends with the labels, so that a caller can add more. */}}
{{- define "opwire.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "opwire.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The job label of this release's metrics, unique in a cluster. */}}
{{- define "opwire.job" -}}
{{ .Release.Namespace }}/{{ include "opwire.name" . }}
{{- end }}

{{/* Refuses values that would install, but not work. */}}
{{- define "opwire.check" -}}
{{- with .Values }}
  {{- if not .image.repository }}
    {{- fail "set image.repository: no image is published, so build the Dockerfile and push it to your registry" }}
  {{- end }}
  {{- $authenticates := or .auth.tokens.secretName .auth.clientCa.secretName }}
  {{- if not (or .insecure (and .tls.secretName $authenticates)) }}
    {{- fail "opwire needs encryption (tls.secretName) and authentication (auth.tokens.secretName or auth.clientCa.secretName). On a network that you trust, set insecure=true" }}
  {{- end }}
  {{- if and .auth.clientCa.secretName (not .tls.secretName) }}
    {{- fail "auth.clientCa.secretName needs tls.secretName" }}
  {{- end }}
  {{- if and (or .autoscaling.enabled .prometheusRule.enabled) (not .serviceMonitor.enabled) }}
    {{- fail "autoscaling and prometheusRule need serviceMonitor.enabled, which sets the job label that they query" }}
  {{- end }}
  {{- if and .autoscaling.enabled (not .autoscaling.prometheusUrl) }}
    {{- fail "autoscaling needs autoscaling.prometheusUrl" }}
  {{- end }}
  {{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) }}
    {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The server's settings, by flag name in camel case. */}}
{{- define "opwire.settings" -}}
{{- with .Values -}}
listen: "{{ .listenHost }}:50051"
metricsListen: "{{ .listenHost }}:9464"
gracePeriod: {{ int .shutdown.graceSeconds }}
{{ .gpu.enabled | ternary "requireGpu" "noGpu" }}: true
{{- if .insecure }}
insecure: true
{{- end }}
{{- if .tls.secretName }}
tlsCert: /etc/opwire/tls/tls.crt
tlsKey: /etc/opwire/tls/tls.key
{{- end }}
{{- if .auth.tokens.secretName }}
tokenFile: /etc/opwire/tokens/{{ .auth.tokens.key }}
{{- end }}
{{- if .auth.clientCa.secretName }}
tlsClientCa: /etc/opwire/client-ca/{{ .auth.clientCa.key }}
{{- end }}
{{- with .auth.certificateNames }}
certificateNames: {{ join "," . | quote }}
{{- end }}
{{- with .server }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The Secrets to mount, by folder. Only the keys named here are mounted: a CA's Secret may hold its private key. */}}
{{- define "opwire.secrets" -}}
{{- with .Values.tls.secretName }}
tls: {name: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- range $folder, $secret := dict "tokens" .Values.auth.tokens "client-ca" .Values.auth.clientCa }}
{{- if $secret.secretName }}
{{ $folder }}: {name: {{ quote $secret.secretName }}, keys: [{{ quote $secret.key }}]}
{{- end }}
{{- end }}
{{- end }}
