apiVersion: 1
providers:
  - name: Braid
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
