# Prometheus and Grafana for a proxy that runs outside Docker, at the address in
# prometheus/host.yml. They share the host's network, to reach a proxy on its loopback.
name: llama-dealer

services:
  prometheus:
    extends: {file: monitoring.yaml, service: prometheus}
    network_mode: host
    command:
      - --config.file=/etc/prometheus/host.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090

  grafana:
    extends: {file: monitoring.yaml, service: grafana}
    network_mode: host
    extra_hosts: ["prometheus:127.0.0.1"]
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: ${GRAFANA_PORT:-3000}

secrets:
  api_key:
    environment: DEALER_API_KEY

volumes:
  prometheus:
  grafana:
