apiVersion: 1
providers:
  - name: collbench
    type: file
    options:
      path: /var/lib/grafana/dashboards
