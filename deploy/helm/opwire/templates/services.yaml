{{- /* A service mesh would take a port named grpc for cleartext. */}}
{{- $protocol := ternary ", appProtocol: tls" "" (not (empty .Values.tls.secretName)) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "opwire.name" . }}
  {{- include "opwire.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "opwire.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc{{ $protocol }}}
---
# One DNS record for each ready replica. The metrics port has no authentication, so it is only on
# this Service, which cannot be reached from outside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "opwire.name" . }}-headless
  {{- include "opwire.metadata" . | nindent 2 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector: {{- include "opwire.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc{{ $protocol }}}
    - {name: metrics, port: 9464, targetPort: metrics}
