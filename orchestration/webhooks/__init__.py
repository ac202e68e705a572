"""What providers tell us unasked: processing the inbox, and finding what never reached it.

A provider's event is a `Notice`, and a notice in the `inbox` is a `Letter`. The `processor` takes
the letters that are due, the `examiner` gets each one's reports from the provider's adapter, and
`hearing` brings each report to its payment. A rehearsal asks whether a report would change
anything, and stores nothing. Webhooks to merchants are in `orchestration.notifications`.
"""
