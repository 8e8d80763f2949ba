{{- include "opwire.check" . }}
{{- $gpu := .Values.gpu }}
{{- $secrets := include "opwire.secrets" . | fromYaml }}
{{- $resources := deepCopy .Values.resources }}
{{- $tolerations := .Values.tolerations }}
{{- if $gpu.enabled }}
  {{- $_ := set $resources.limits $gpu.resource $gpu.count }}
  {{- $tolerations = concat $gpu.tolerations $tolerations }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "opwire.name" . }}
  {{- include "opwire.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "opwire.selector" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  # Clients get time to find a new pod before the next old one goes.
  minReadySeconds: 30
  # Pulling the GPU image and waiting for the old pod's GPU come before start-up.
  progressDeadlineSeconds: {{ add 600 .Values.shutdown.graceSeconds .Values.startupSeconds }}
  template:
    metadata:
      labels: {{- merge (include "opwire.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # Links to a Service named opwire-* would be OPWIRE_ variables, which the server reads as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 10 }}
      {{- $optional := pick .Values "nodeSelector" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- $_ := set $optional "tolerations" $tolerations }}
      {{- $_ := set $optional "runtimeClassName" (and $gpu.enabled $gpu.runtimeClassName) }}
      {{- $_ := set $optional "imagePullSecrets" .Values.image.pullSecrets }}
      {{- $_ := set $optional "securityContext" .Values.podSecurityContext }}
      {{- range $field, $value := $optional }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            {{- range $flag, $value := include "opwire.settings" . | fromYaml }}
            - name: OPWIRE_{{ snakecase $flag | upper }}
              {{- /* Without toJson, a large number would be written as 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
            {{- if $gpu.enabled }}
            - name: CUDA_CACHE_PATH
              value: /tmp/cuda
            - name: OPWIRE_KERNEL_CACHE_DIR
              value: /var/cache/opwire
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # The port opens only once every GPU has passed its check.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # A restart loses every resident tensor, so this one is patient.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.shutdown.delaySeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote . }}]}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          # Whole folders, since Kubernetes never updates a file that is mounted by itself.
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $gpu.enabled }}
            - {name: kernels, mountPath: /var/cache/opwire}
            {{- end }}
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/opwire/{{ $folder }}, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- if $gpu.enabled }}
        - name: kernels
          {{- toYaml ($gpu.kernelCacheVolume | default (dict "emptyDir" dict)) | nindent 10 }}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret:
            secretName: {{ quote $secret.name }}
            defaultMode: 288 # 0440
            items:
              {{- range $secret.keys }}
              - {key: {{ quote . }}, path: {{ quote . }}}
              {{- end }}
        {{- end }}
