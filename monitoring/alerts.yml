# Alerts for Counterfoil. They need rules.yml beside them. See docs/monitoring.md.
groups:
  - name: counterfoil-objectives
    rules:
      - alert: WebhooksAcknowledgedSlowly
        expr: |
          (counterfoil:burn:1h{objective="webhook_ack"} > 14.4 and counterfoil:burn:5m{objective="webhook_ack"} > 14.4)
          or
          (counterfoil:burn:6h{objective="webhook_ack"} > 6 and counterfoil:burn:30m{objective="webhook_ack"} > 6)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Too many webhooks fail, or take over 500 ms to acknowledge."
          runbook_url: docs/runbooks.md#webhooksacknowledgedslowly

      - alert: WebhooksProcessedSlowly
        expr: |
          (counterfoil:burn:1h{objective="webhook_processing"} > 14.4 and counterfoil:burn:5m{objective="webhook_processing"} > 14.4)
          or
          (counterfoil:burn:6h{objective="webhook_processing"} > 6 and counterfoil:burn:30m{objective="webhook_processing"} > 6)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Too many webhooks die, or take over 60 s to process."
          runbook_url: docs/runbooks.md#webhooksprocessedslowly

      - alert: OwnLatencyHigh
        expr: |
          (counterfoil:burn:1h{objective="own_latency"} > 6 and counterfoil:burn:5m{objective="own_latency"} > 6)
          or
          (counterfoil:burn:6h{objective="own_latency"} > 2 and counterfoil:burn:30m{objective="own_latency"} > 2)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Too many payment requests take over 200 ms of our own time."
          runbook_url: docs/runbooks.md#ownlatencyhigh

      - alert: ObjectiveAtRisk
        expr: counterfoil:burn:3d > 1 and counterfoil:burn:6h > 1
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "At this rate the objective {{ $labels.objective }} will be missed."
          runbook_url: docs/runbooks.md#objectiveatrisk

  - name: counterfoil-service
    rules:
      - alert: ProcessDown
        expr: up{job="counterfoil"} == 0 or absent(up{job="counterfoil"})
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "A process cannot be scraped."
          runbook_url: docs/runbooks.md#processdown

      - alert: ShardDown
        expr: counterfoil_shard_up == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} cannot read shard {{ $labels.shard }}."
          runbook_url: docs/runbooks.md#sharddown

      - alert: DiskFull
        expr: increase(counterfoil_disk_full_total[5m]) > 0
        labels: { severity: page }
        annotations:
          summary: "The {{ $labels.place }} disk of {{ $labels.instance }} is full."
          runbook_url: docs/runbooks.md#diskfull

      - alert: DiskFilling
        expr: counterfoil_disk_free_bytes < 2 * 2 ^ 30
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The {{ $labels.place }} disk of {{ $labels.instance }} has under 2 GiB free."
          runbook_url: docs/runbooks.md#diskfilling

      - alert: NoWriter
        expr: |
          max without (instance) (
            counterfoil_shard_lease_held
            unless on (domain, region, instance) counterfoil:not_home
          ) == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "No process writes shard {{ $labels.shard }}."
          runbook_url: docs/runbooks.md#nowriter

      - alert: WriterOverloaded
        expr: counterfoil_writer_backlog > 2000
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} commands wait for the writer."
          runbook_url: docs/runbooks.md#writeroverloaded

      - alert: RequestsFailing
        expr: |
          sum without (instance, route, method, status) (
            rate(counterfoil_http_requests_total{route=~"/v1/.*", status=~"5.."}[5m])
          ) > 0.01 * sum without (instance, route, method, status) (
            rate(counterfoil_http_requests_total{route=~"/v1/.*"}[5m])
          )
        for: 6m
        labels: { severity: page }
        annotations:
          summary: "Over 1% of API requests get a 5xx."
          runbook_url: docs/runbooks.md#requestsfailing

      - alert: WorkerCrashing
        expr: sum without (instance) (increase(counterfoil_worker_restarts_total[10m])) >= 3
        labels: { severity: page }
        annotations:
          summary: "The worker {{ $labels.worker }} keeps crashing."
          runbook_url: docs/runbooks.md#workercrashing

      - alert: ProjectionsBehind
        expr: max without (instance) (counterfoil_projection_lag_seconds) > 5
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "The read models are {{ $value | humanizeDuration }} behind the log."
          runbook_url: docs/runbooks.md#projectionsbehind

      - alert: LogLinesDropped
        expr: increase(counterfoil_log_lines_dropped_total[10m]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} cannot write its log."
          runbook_url: docs/runbooks.md#loglinesdropped

  - name: counterfoil-payments
    rules:
      - alert: BreakerOpen
        expr: min without (instance, state) (counterfoil_breaker_state{state="closed"}) == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The breaker of {{ $labels.provider }} is open."
          runbook_url: docs/runbooks.md#breakeropen

      - alert: ProviderRefusingCalls
        expr: max without (instance) (counterfoil_provider_alert{kind="refusing_calls"}) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.provider }} turns our calls away."
          runbook_url: docs/runbooks.md#providerrefusingcalls

      - alert: ProviderMisconfigured
        expr: max without (instance) (counterfoil_provider_alert{kind="misconfigured"}) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The account at {{ $labels.provider }} is not set up for some of our requests."
          runbook_url: docs/runbooks.md#providermisconfigured

      - alert: ProviderDegraded
        expr: |
          max without (instance) (counterfoil_provider_alert{kind=~"slow|approvals_falling"}) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.provider }} needs a look ({{ $labels.kind }})."
          runbook_url: docs/runbooks.md#providerdegraded

      - alert: UnknownsPilingUp
        expr: |
          max without (instance) (
            counterfoil_unfinished_attempts{status="unknown"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 50
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} attempts at {{ $labels.provider }} have an unknown outcome."
          runbook_url: docs/runbooks.md#unknownspilingup

      - alert: UnknownUnresolved
        expr: |
          max without (instance) (
            counterfoil_unfinished_attempt_age_seconds{status="unknown"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 3600
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "An attempt at {{ $labels.provider }} is still unknown after {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#unknownunresolved

      - alert: UnknownsResolvedSlowly
        expr: |
          histogram_quantile(0.9, sum without (shard) (max without (instance) (
            increase(counterfoil_unknown_resolution_seconds_bucket[1h])
            unless on (domain, region, instance) counterfoil:not_home
          ))) > 900
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "A tenth of the unknowns at {{ $labels.provider }} take over 15 minutes to resolve."
          runbook_url: docs/runbooks.md#unknownsresolvedslowly

      - alert: QueueDeep
        expr: |
          max without (instance) (
            counterfoil_queue_depth
            unless on (domain, region, instance) counterfoil:not_home
          ) > 10000
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} payments wait in the queue {{ $labels.queue }}."
          runbook_url: docs/runbooks.md#queuedeep

      - alert: QueueStalled
        expr: |
          max without (instance) (
            counterfoil_queue_age_seconds
            unless on (domain, region, instance) counterfoil:not_home
          ) > 900
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Work in the queue {{ $labels.queue }} has been due for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#queuestalled

      - alert: DeadLetters
        expr: |
          max without (instance) (
            counterfoil_dead_letters
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} dead letters ({{ $labels.kind }}) wait for a person."
          runbook_url: docs/runbooks.md#deadletters

      - alert: DuplicateRefunds
        expr: |
          sum without (shard) (max without (instance) (
            increase(counterfoil_duplicate_refunds_total[1h])
            unless on (domain, region, instance) counterfoil:not_home
          )) > 0
        labels: { severity: ticket }
        annotations:
          summary: "Surplus charges at {{ $labels.provider }} are being refunded."
          runbook_url: docs/runbooks.md#duplicaterefunds

      - alert: FraudBacklogOld
        expr: max without (instance) (counterfoil_fraud_backlog_age_seconds) > 1800
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "A payment has awaited its fraud score for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#fraudbacklogold

      - alert: FraudReviewsWaiting
        expr: |
          max without (instance) (
            counterfoil_fraud_review_age_seconds
            unless on (domain, region, instance) counterfoil:not_home
          ) > 86400
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "A payment has awaited its review for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#fraudreviewswaiting

      - alert: DisputesDue
        expr: |
          max without (instance) (
            counterfoil_disputes_due
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Disputes that need a response within three days: {{ $value }}."
          runbook_url: docs/runbooks.md#disputesdue

  - name: counterfoil-webhooks
    rules:
      - alert: WebhooksStopped
        expr: |
          sum without (instance, result) (
            increase(counterfoil_webhook_ack_seconds_count{result="acknowledged"}[15m])
          ) == 0
          and sum without (instance, kind, outcome) (
            increase(counterfoil_provider_calls_total{kind="send", outcome=~"approved|pending"}[15m])
          ) >= 5
          and max without (instance) (counterfoil_webhooks_expected) == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.provider }} takes payments, and none of its webhooks has come for 15 minutes."
          runbook_url: docs/runbooks.md#webhooksstopped

      - alert: WebhookSignaturesFailing
        expr: |
          sum without (instance, result) (
            increase(counterfoil_webhook_ack_seconds_count{result="refused"}[10m])
          ) >= 10
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Deliveries to the endpoint of {{ $labels.provider }} are being refused."
          runbook_url: docs/runbooks.md#webhooksignaturesfailing

      - alert: InboxBehind
        expr: |
          max without (instance) (
            counterfoil_inbox_lag_seconds
            unless on (domain, region, instance) counterfoil:not_home
          ) > 60
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "A webhook of {{ $labels.provider }} has been due for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#inboxbehind

      - alert: WebhooksPaused
        expr: |
          max without (instance) (counterfoil_webhooks_unfinished_age_seconds{state="paused"}) > 86400
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Webhooks of {{ $labels.provider }} have been paused for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#webhookspaused

  - name: counterfoil-books
    rules:
      - alert: BooksDamaged
        expr: |
          max without (instance) (counterfoil_self_check_problems) > 0
          or max without (instance) (counterfoil_audit_problems) > 0
        labels: { severity: page }
        annotations:
          summary: "A check of the books has found a problem in shard {{ $labels.shard }}."
          runbook_url: docs/runbooks.md#booksdamaged

      - alert: FundsShortfall
        expr: |
          max without (instance) (
            counterfoil_funds_shortfall
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} {{ $labels.currency }} of what merchants are owed is not there."
          runbook_url: docs/runbooks.md#fundsshortfall

      - alert: SelfCheckStalled
        expr: |
          max without (instance) (counterfoil_self_check_lag_events) > 0
          and max without (instance) (increase(counterfoil_self_check_busy_seconds_total[30m])) == 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "The self-check of shard {{ $labels.shard }} has stopped."
          runbook_url: docs/runbooks.md#selfcheckstalled

      - alert: TransfersOverdue
        expr: |
          max without (instance) (
            counterfoil_transfer_age_seconds
            unless on (domain, region, instance) counterfoil:not_home
          ) > 300
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Money has been on its way between two merchants for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#transfersoverdue

      - alert: ShopperChargedTwice
        expr: |
          max without (instance) (
            counterfoil_open_cases{kind=~"duplicate_charge|undo_failed"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "A surplus charge has not been undone ({{ $labels.kind }})."
          runbook_url: docs/runbooks.md#shopperchargedtwice

      - alert: CasesAging
        expr: |
          max without (instance) (
            counterfoil_open_case_age_seconds
            unless on (domain, region, instance) counterfoil:not_home
          ) > 7 * 86400
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "A case ({{ $labels.kind }}) has been open for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#casesaging

      - alert: FetchFailing
        expr: |
          max without (instance) (
            counterfoil_automatic_work_wait_seconds{work="fetch"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 7200
        labels: { severity: ticket }
        annotations:
          summary: "Fetching from {{ $labels.provider }} has been failing for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#fetchfailing

      - alert: CloseOverdue
        expr: |
          max without (instance) (
            counterfoil_automatic_work_wait_seconds{work="close"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 5 * 86400
        labels: { severity: ticket }
        annotations:
          summary: "A day has been unable to close for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#closeoverdue

      - alert: PayoutFilesNotWritten
        expr: |
          max without (instance) (
            counterfoil_automatic_work_wait_seconds{work="payout_files"}
            unless on (domain, region, instance) counterfoil:not_home
          ) > 900
        labels: { severity: ticket }
        annotations:
          summary: "A payout file has been waiting to be written for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbooks.md#payoutfilesnotwritten

      - alert: BankDetailsFlagged
        expr: |
          max without (instance) (
            counterfoil_flagged_payouts
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Payouts that are held for flagged bank details: {{ $value }}."
          runbook_url: docs/runbooks.md#bankdetailsflagged

      - alert: FrozenAfterLoss
        expr: |
          max without (instance, shard) (
            counterfoil_frozen
            unless on (domain, region, instance) counterfoil:not_home
          ) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Inherited work and payouts are frozen after a loss of data."
          runbook_url: docs/runbooks.md#frozenafterloss

  - name: counterfoil-regions
    rules:
      - alert: NoHome
        expr: |
          max without (instance, region) (
            counterfoil_region_is_home and on (domain, region, instance) counterfoil_region_mode{mode!="alone"}
          ) == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "No region holds the lease of the domain."
          runbook_url: docs/runbooks.md#nohome

      - alert: RegionExposed
        expr: |
          max without (instance) (
            counterfoil_region_exposed and on (domain, region, instance) counterfoil_region_mode{mode="protected"}
          ) > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Shard {{ $labels.shard }} acknowledges what the other region would not have."
          runbook_url: docs/runbooks.md#regionexposed

      - alert: StandbyBehind
        expr: max without (instance) (counterfoil_region_lag_seconds) > 30
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The standby is over 30 s behind the home."
          runbook_url: docs/runbooks.md#standbybehind

      - alert: StandbyDiffers
        expr: max without (instance) (counterfoil_region_differing_hours) > 0
        labels: { severity: page }
        annotations:
          summary: "The standby's log of shard {{ $labels.shard }} differs from the home's."
          runbook_url: docs/runbooks.md#standbydiffers

      - alert: StreamBehind
        expr: max without (instance) (counterfoil_relay_lag_seconds) > 60
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The feed {{ $labels.feed }} is {{ $value | humanizeDuration }} behind the log."
          runbook_url: docs/runbooks.md#streambehind
