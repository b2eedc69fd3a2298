groups:
  - name: llama-dealer
    rules:
      - alert: DealerDown
        expr: up{job="llama-dealer"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape llama-dealer; it is down, or the API key is wrong.

      - alert: DealerRequestsFailing
        expr: >-
          sum by (model, outcome) (increase(
            dealer_requests_total{model!="",outcome=~"load_failed|backend_error|refused"}[15m]
          )) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} ended as {{ $labels.outcome }}.

      - alert: DealerQueueStuck
        expr: sum by (model) (dealer_queued_requests) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The queue for {{ $labels.model }} has not emptied in 15 minutes.

      - alert: DealerSwappingOften
        expr: sum by (model) (increase(dealer_evictions_total{reason="conflict"}[30m])) > 6
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} keeps losing its cards; give it another group."

      - alert: DealerDraftRejected
        expr: >-
          sum by (model) (increase(dealer_draft_accepted_tokens_total[1h]))
          / (sum by (model) (increase(dealer_draft_tokens_total[1h])) > 1000) < 0.3
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} accepts under 30% of its draft; it may be faster without."

      - alert: DealerLayersOnCpu
        expr: >-
          max by (model, group) (dealer_gpu_layers > 0)
          < max by (model, group) (dealer_model_layers)
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Part of {{ $labels.model }} runs on the CPU.

      - alert: DealerCardHot
        # A sensor that states no limit is taken to have one of 100 °C.
        expr: >-
          max by (card, sensor) (
            dealer_card_sensor_celsius > dealer_card_sensor_limit_celsius - 5
            or (dealer_card_sensor_celsius > 95 unless dealer_card_sensor_limit_celsius)
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.sensor }} of {{ $labels.card }} is within 5 °C of its limit.

      - alert: DealerCardSilent
        expr: max by (card) (dealer_card_silent) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The driver of {{ $labels.card }} does not answer; the card may have hung.
