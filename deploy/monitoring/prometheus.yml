# Scrapes the cluster in docker-compose.yml. See docs/operations/monitoring.md.

global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

# Any node can report every stream. Only one of these two jobs requests stream metrics.
scrape_configs:
  - job_name: braid-nodes
    params: { streams: [""] }
    authorization: { credentials_file: /secrets/password }
    static_configs:
      - targets: ["node1:6380", "node2:6380", "node3:6380", "node4:6380", "node5:6380"]

  - job_name: braid-edge
    authorization: { credentials_file: /secrets/password }
    static_configs:
      - targets: ["edge:6380"]
