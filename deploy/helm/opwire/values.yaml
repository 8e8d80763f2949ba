# docs/deployment.md shows these in use.

image:
  # Required: no image is published, so build the Dockerfile and push it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Ignored with autoscaling.
replicas: 1

gpu:
  # False serves from the CPU alone, and ignores the rest of this section.
  enabled: true
  # For each replica.
  count: 1
  resource: nvidia.com/gpu
  # Needed where NVIDIA's runtime is not the nodes' default.
  runtimeClassName: ""
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Where compiled kernels are kept: a volume source, such as a persistentVolumeClaim. The default is
  # an emptyDir, which outlives a container but not its pod.
  kernelCacheVolume: {}

# The server takes its threads from the CPU limit, and 3/4 of the memory limit for tensors and caches.
# Requests default to the limits.
resources:
  limits:
    cpu: 4
    memory: 16Gi

# The Secrets must exist in the release's namespace. Changing one needs no restart.
tls:
  # With the keys tls.crt and tls.key.
  secretName: ""
auth:
  # Lines of TOKEN or NAME TOKEN.
  tokens: {secretName: "", key: tokens}
  # The CAs of client certificates.
  clientCa: {secretName: "", key: ca.crt}
  # Common names of client certificates that get usage metrics of their own.
  certificateNames: []
# Allows serving without TLS or without authentication.
insecure: false

# The server's flags in camel case: threads, memoryLimit, gpuMemoryLimit, kernelCacheSize,
# maxMessageSize, maxQueue, maxSessions, maxJobTime, progressTimeout, logRequests, otlpEndpoint and
# traceRatio.
server: {}
extraEnv: []

# "[::]" in an IPv6 cluster.
listenHost: 0.0.0.0
# For loading the GPU libraries and checking each GPU.
startupSeconds: 300
shutdown:
  # A pod serves this long after it is told to stop, while Services drop it.
  delaySeconds: 5
  # Then admitted work has this long.
  graceSeconds: 25

service:
  type: ClusterIP
  port: 50051
  annotations: {}

# A surge would wait for a GPU that the old pods still hold.
rollingUpdate:
  maxSurge: 0
  maxUnavailable: 1
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs KEDA, and serviceMonitor.enabled.
autoscaling:
  enabled: false
  # Required: the Prometheus that scrapes the servers.
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  # The target for a request's mean time in the queue.
  queueSeconds: 0.1
  # Removing a replica loses its resident tensors, so it is done reluctantly.
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

# These two need the Prometheus Operator. The labels are those by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar. One dashboard shows every release, so enable it in one.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
