# Five storage nodes, and an edge for clients on 127.0.0.1:6379. See docs/guides/compose.md.

x-container: &container
  image: ${BRAID_IMAGE:-braid:local}
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  BRAID_PEERS: 1=node1:6381,2=node2:6381,3=node3:6381,4=node4:6381,5=node5:6381
  BRAID_RESP: 0.0.0.0:6379
  BRAID_HTTP: 0.0.0.0:6380
  BRAID_PASSWORD_FILE: /secrets/password
  BRAID_CLUSTER_SECRET_FILE: /secrets/cluster-secret
  BRAID_TOKEN_SECRET_FILE: /secrets/token-secret
  # With no value here, it is passed on only if it is set where Compose runs.
  BRAID_ALLOW_ORIGIN:

x-node: &node
  <<: *container
  restart: unless-stopped
  depends_on:
    secrets: { condition: service_completed_successfully }
  # Docker would forward the lookup of a stopped peer's name to external DNS servers.
  dns: 127.0.0.1
  dns_search: .
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }

x-edge: &edge
  <<: *node
  environment: { <<: *settings, BRAID_EDGE: "true" }
  volumes: ["secrets:/secrets:ro"]

x-monitoring: &monitoring
  profiles: [monitoring]
  # The owner of the secrets and the volumes.
  user: "65532:65532"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    monitoring-setup: { condition: service_completed_successfully }

services:
  # Builds the image, makes the secrets if they are missing, and exits.
  secrets:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BINARY: ${BRAID_BINARY:-source}
        RUST_IMAGE: ${BRAID_RUST_IMAGE:-rust:1.100-bookworm}
    command: secret /secrets/password /secrets/cluster-secret /secrets/token-secret
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["secrets:/secrets"]

  edge:
    <<: *edge
    ports:
      - 127.0.0.1:${BRAID_RESP_PORT:-6379}:6379
      - 127.0.0.1:${BRAID_HTTP_PORT:-6380}:6380

  # `docker compose up --scale extra-edge=N`. Replicas can't share a port, so Docker picks theirs.
  extra-edge:
    <<: *edge
    deploy: { replicas: 0 }
    ports: ["127.0.0.1::6379", "127.0.0.1::6380"]

  node1:
    <<: *node
    environment: { <<: *settings, BRAID_NODE_ID: "1", BRAID_PEER: "0.0.0.0:6381" }
    volumes: ["node1:/data", "secrets:/secrets:ro"]

  node2:
    <<: *node
    environment: { <<: *settings, BRAID_NODE_ID: "2", BRAID_PEER: "0.0.0.0:6381" }
    volumes: ["node2:/data", "secrets:/secrets:ro"]

  node3:
    <<: *node
    environment: { <<: *settings, BRAID_NODE_ID: "3", BRAID_PEER: "0.0.0.0:6381" }
    volumes: ["node3:/data", "secrets:/secrets:ro"]

  node4:
    <<: *node
    environment: { <<: *settings, BRAID_NODE_ID: "4", BRAID_PEER: "0.0.0.0:6381" }
    volumes: ["node4:/data", "secrets:/secrets:ro"]

  node5:
    <<: *node
    environment: { <<: *settings, BRAID_NODE_ID: "5", BRAID_PEER: "0.0.0.0:6381" }
    volumes: ["node5:/data", "secrets:/secrets:ro"]

  # `docker compose --profile monitoring up`. See docs/operations/monitoring.md.

  # Makes Grafana's password, and exits. Mounted here first, the volumes get this image's owner.
  monitoring-setup:
    <<: *container
    profiles: [monitoring]
    depends_on:
      secrets: { condition: service_completed_successfully }
    command: secret /secrets/grafana-password
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["prometheus:/data", "grafana:/secrets"]

  prometheus:
    <<: *monitoring
    image: ${BRAID_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: --config.file=/monitoring/prometheus.yml --storage.tsdb.path=/data
    volumes: ["./monitoring:/monitoring:ro", "prometheus:/data", "secrets:/secrets:ro"]

  grafana:
    <<: *monitoring
    image: ${BRAID_GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    environment:
      GF_PATHS_DATA: /data
      GF_PATHS_PLUGINS: /data/plugins
      GF_SECURITY_ADMIN_PASSWORD__FILE: /data/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/braid.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${BRAID_GRAFANA_PORT:-3000}:3000"]
    volumes: ["./monitoring/grafana:/etc/grafana/provisioning:ro", "grafana:/data"]

volumes:
  prometheus:
  grafana:
  secrets:
  node1:
  node2:
  node3:
  node4:
  node5:
