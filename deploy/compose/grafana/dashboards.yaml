apiVersion: 1
providers:
  - name: opwire
    type: file
    options:
      path: /etc/grafana/dashboards
