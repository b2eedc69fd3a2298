# llama-dealer, Prometheus and Grafana, published on this machine only. See docs/docker.md.
name: llama-dealer

services:
  dealer:
    extends:
      file: gpu/${GPU:-rocm}.yaml
      service: dealer
    init: true
    restart: unless-stopped
    # Replies get 60 s to finish, and then conversations are saved to disk.
    stop_grace_period: 3m
    ports:
      - 127.0.0.1:${DEALER_PORT:-8080}:8080
    environment:
      DEALER_API_KEYS: ${DEALER_API_KEY:?set it in .env, as in .env.example}
    volumes:
      # A folder, because a mounted file goes stale when an editor replaces it.
      - type: bind
        source: ${CONFIG_DIR:-./config}
        target: /config
        read_only: true
      - type: bind
        source: ${MODELS_DIR:?set it in .env to the folder with your models}
        target: /models
        read_only: true
      - ${CACHE_DIR:-cache}:/cache
      - ${LLAMA_BUILD_DIR:-no-build}:/opt/llama:ro

  prometheus:
    extends: {file: monitoring.yaml, service: prometheus}
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090

  grafana:
    extends: {file: monitoring.yaml, service: grafana}
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000

secrets:
  api_key:
    environment: DEALER_API_KEY

volumes:
  cache:
  no-build: # stays empty; it stands in when LLAMA_BUILD_DIR is not set
  prometheus:
  grafana:
