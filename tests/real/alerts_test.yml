# For `promtool test rules`. In each test one series deserves the alert and another just does not.
rule_files: [../../grafana/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="llama-dealer",instance="gone"}', values: 1 0 0 0}
      - {series: 'up{job="llama-dealer",instance="restarted"}', values: 1 1 0 0}
      - {series: 'up{job="other"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: DealerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: llama-dealer, instance: gone, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape llama-dealer; it is down, or the API key is wrong.

  - interval: 1m
    input_series:
      - {series: 'dealer_requests_total{model="a",outcome="load_failed"}', values: 0 1x20}
      - {series: 'dealer_requests_total{outcome="refused"}', values: 0+1x21}
      - {series: 'dealer_requests_total{model="a",outcome="cancelled"}', values: 0+1x21}
    alert_rule_test:
      - alertname: DealerRequestsFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {model: a, outcome: load_failed, severity: warning}
            exp_annotations: {summary: Requests for a ended as load_failed.}
      - {alertname: DealerRequestsFailing, eval_time: 20m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'dealer_queued_requests{model="a"}', values: 1x16}
      - {series: 'dealer_queued_requests{model="b"}', values: 3x7 0 3x7}
    alert_rule_test:
      - alertname: DealerQueueStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations: {summary: The queue for a has not emptied in 15 minutes.}

  - interval: 5m
    input_series:
      - {series: 'dealer_evictions_total{model="a",reason="conflict"}', values: 0+2x6}
      - {series: 'dealer_evictions_total{model="b",reason="conflict"}', values: 0 1 2 2 3 4 4}
      - {series: 'dealer_evictions_total{model="b",reason="ttl"}', values: 0+2x6}
    alert_rule_test:
      - alertname: DealerSwappingOften
        eval_time: 30m
        exp_alerts:
          - exp_labels: {model: a, severity: info}
            exp_annotations: {summary: a keeps losing its cards; give it another group.}

  - interval: 1m
    input_series:
      - {series: 'dealer_draft_tokens_total{model="poor"}', values: 0+100x60}
      - {series: 'dealer_draft_accepted_tokens_total{model="poor"}', values: 0+25x60}
      - {series: 'dealer_draft_tokens_total{model="good"}', values: 0+100x60}
      - {series: 'dealer_draft_accepted_tokens_total{model="good"}', values: 0+35x60}
      - {series: 'dealer_draft_tokens_total{model="hardly-used"}', values: 0+5x60}
      - {series: 'dealer_draft_accepted_tokens_total{model="hardly-used"}', values: 0x60}
    alert_rule_test:
      - alertname: DealerDraftRejected
        eval_time: 60m
        exp_alerts:
          - exp_labels: {model: poor, severity: info}
            exp_annotations: {summary: poor accepts under 30% of its draft; it may be faster without.}

  - interval: 1m
    input_series:
      - {series: 'dealer_gpu_layers{model="spilled",group="g"}', values: 30x6}
      - {series: 'dealer_model_layers{model="spilled",group="g"}', values: 31x6}
      - {series: 'dealer_gpu_layers{model="fits",group="g"}', values: 31x6}
      - {series: 'dealer_model_layers{model="fits",group="g"}', values: 31x6}
      - {series: 'dealer_gpu_layers{model="cpu-only",group="none"}', values: 0x6}
      - {series: 'dealer_model_layers{model="cpu-only",group="none"}', values: 31x6}
    alert_rule_test:
      - alertname: DealerLayersOnCpu
        eval_time: 6m
        exp_alerts:
          - exp_labels: {model: spilled, group: g, severity: info}
            exp_annotations: {summary: Part of spilled runs on the CPU.}

  - interval: 1m
    input_series:
      - {series: 'dealer_card_sensor_celsius{card="hot",sensor="memory"}', values: 86x3}
      - {series: 'dealer_card_sensor_limit_celsius{card="hot",sensor="memory"}', values: 90x3}
      - {series: 'dealer_card_sensor_celsius{card="hot",sensor="junction"}', values: 104x3}
      - {series: 'dealer_card_sensor_limit_celsius{card="hot",sensor="junction"}', values: 110x3}
      - {series: 'dealer_card_sensor_celsius{card="old",sensor="edge"}', values: 96x3}
      - {series: 'dealer_card_sensor_celsius{card="warm",sensor="edge"}', values: 94x3}
    alert_rule_test:
      - alertname: DealerCardHot
        eval_time: 3m
        exp_alerts:
          - exp_labels: {card: hot, sensor: memory, severity: critical}
            exp_annotations: {summary: The memory of hot is within 5 °C of its limit.}
          - exp_labels: {card: old, sensor: edge, severity: critical}
            exp_annotations: {summary: The edge of old is within 5 °C of its limit.}

  - interval: 1m
    input_series:
      - {series: 'dealer_card_silent{card="ROCm0"}', values: 0 1 1 1}
      - {series: 'dealer_card_silent{card="ROCm1"}', values: 1 1 0 1}
    alert_rule_test:
      - alertname: DealerCardSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {card: ROCm0, severity: critical}
            exp_annotations: {summary: The driver of ROCm0 does not answer; the card may have hung.}
