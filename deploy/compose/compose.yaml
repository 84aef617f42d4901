# TOKENWAY_API_KEY=... docker compose --file deploy/compose/compose.yaml up --build
name: tokenway
services:
  tokenway:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: cpu}
    command: [serve, --config, /etc/tokenway/tokenway.yaml, --host, 0.0.0.0]
    environment:
      TOKENWAY_API_KEY: ${TOKENWAY_API_KEY:?set it to a key of your choice}
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - ./config:/etc/tokenway:ro # the folder, since a mounted file stays the old one when an editor replaces it
      - models:/cache
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 150s
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    restart: unless-stopped
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/overview.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tokenway.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenway.yaml:ro
      - ../grafana/dashboards:/dashboards:ro
    restart: unless-stopped
volumes:
  models:
  metrics:
