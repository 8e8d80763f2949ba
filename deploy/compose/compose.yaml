# The server on the CPU, with Prometheus and Grafana, all on this machine's loopback.
# docker compose -f deploy/compose/compose.yaml up --build
name: opwire

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *hardened
    image: opwire:cpu
    pull_policy: build
    build:
      context: ../..
      target: cpu
      args: {BUILD_BASE: "debian:12-slim"}
    environment:
      # The server listens on the container's address, and cannot see that only loopback leads there.
      # Replace this with TLS and authentication before you publish the port any wider.
      OPWIRE_INSECURE: "true"
      OPWIRE_GRACE_PERIOD: "25"
    ports: ["127.0.0.1:50051:50051"]
    # The server takes 3/4 of this for tensors and caches.
    mem_limit: ${SERVER_MEMORY:-8g}
    stop_grace_period: 35s
    read_only: true
    tmpfs: [/tmp]

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/opwire/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    # Anyone on this machine may look. There is no account, so there is no password to guess.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/opwire.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/opwire.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/opwire.yaml:ro
      - ../helm/opwire/files/dashboard.json:/etc/grafana/dashboards/opwire.json:ro

volumes:
  prometheus:
