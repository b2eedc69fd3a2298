# The two services that compose.yaml and compose.host.yaml share.
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets:
      # Some releases of Compose from 2023 default to a mode that only root can read.
      - {source: api_key, target: /run/secrets/api_key, mode: 0444}
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env, as in .env.example}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/llama-dealer.json
    volumes:
      - ./provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
