# What alerts.yml builds on. Every aggregation keeps the labels that you give the targets.
groups:
  - name: counterfoil-recorded
    rules:
      # A standby has a copy of the home's queues and cases. Only the home's should raise an alert.
      - record: counterfoil:not_home
        expr: |
          counterfoil_region_is_home == 0
          and on (domain, region, instance) counterfoil_region_mode{mode!="alone"}

      # 99.9% of deliveries are acknowledged in 500 ms. Those that we rightly refuse do not count.
      - record: counterfoil:events:rate5m
        labels: { objective: webhook_ack }
        expr: |
          sum without (instance, provider, result) (
            rate(counterfoil_webhook_ack_seconds_count{result!="refused"}[5m])
          )
      - record: counterfoil:good:rate5m
        labels: { objective: webhook_ack }
        expr: |
          sum without (instance, provider, result, le) (
            rate(counterfoil_webhook_ack_seconds_bucket{result="acknowledged", le="0.5"}[5m])
          )

      # 99% of events are processed in 60 s.
      - record: counterfoil:events:rate5m
        labels: { objective: webhook_processing }
        expr: |
          sum without (instance, provider, result) (
            rate(counterfoil_webhook_processing_seconds_count[5m])
          )
      - record: counterfoil:good:rate5m
        labels: { objective: webhook_processing }
        expr: |
          sum without (instance, provider, result, le) (
            rate(counterfoil_webhook_processing_seconds_bucket{result!="dead", le="60.0"}[5m])
          )

      # 95% of payment requests take under 200 ms of our own time.
      - record: counterfoil:events:rate5m
        labels: { objective: own_latency }
        expr: |
          sum without (instance, route, method) (
            rate(counterfoil_http_own_seconds_count{route=~"/v1/payments.*"}[5m])
          )
      - record: counterfoil:good:rate5m
        labels: { objective: own_latency }
        expr: |
          sum without (instance, route, method, le) (
            rate(counterfoil_http_own_seconds_bucket{route=~"/v1/payments.*", le="0.2"}[5m])
          )

      - record: counterfoil:bad:rate5m
        expr: counterfoil:events:rate5m - counterfoil:good:rate5m
      - record: counterfoil:allowed:rate5m
        expr: |
          counterfoil:events:rate5m{objective="webhook_ack"} * 0.001
          or counterfoil:events:rate5m{objective="webhook_processing"} * 0.01
          or counterfoil:events:rate5m{objective="own_latency"} * 0.05

      # A burn of 1 just meets the objective. The long windows want five bad events at least, so
      # that one slow request on a quiet night wakes nobody.
      - record: counterfoil:burn:5m
        expr: counterfoil:bad:rate5m / counterfoil:allowed:rate5m
      - record: counterfoil:burn:30m
        expr: |
          avg_over_time(counterfoil:bad:rate5m[30m]) / avg_over_time(counterfoil:allowed:rate5m[30m])
      - record: counterfoil:burn:1h
        expr: |
          (avg_over_time(counterfoil:bad:rate5m[1h]) >= 5 / 3600)
          / avg_over_time(counterfoil:allowed:rate5m[1h])
      - record: counterfoil:burn:6h
        expr: |
          (avg_over_time(counterfoil:bad:rate5m[6h]) >= 5 / (6 * 3600))
          / avg_over_time(counterfoil:allowed:rate5m[6h])
      - record: counterfoil:burn:3d
        expr: |
          (avg_over_time(counterfoil:bad:rate5m[3d]) >= 5 / (3 * 86400))
          / avg_over_time(counterfoil:allowed:rate5m[3d])
