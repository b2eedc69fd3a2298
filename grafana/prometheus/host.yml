# For compose.host.yaml. The target is the proxy's `listen` address.
global:
  # Keep it equal to timeInterval in ../provisioning/datasources/prometheus.yaml.
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: llama-dealer
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["127.0.0.1:8080"]
