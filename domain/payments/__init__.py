"""A payment, its attempts at providers, and every decision about them.

`payment` and `attempt` are the aggregates, and a `PaymentState` is one payment with its attempts.
A command loads that state into a `PaymentContext`, records its events, and ends with `advance`,
which does whatever has become due. A request to a provider leaves the decision as a
`ProviderCall`, and the response comes back as another command.

    commands come from      a merchant (`commands`, `operation_commands`), a worker
                            (`worker_commands`), a provider (`provider_events`) or an operator
                            (`operators`)
    attempts begin in       `authorizing`, `reauthorizing` and `operations`
    their outcome is in     `responses`, which says what it means, and `results`, which books it
    unknown outcomes are in `unknowns`, and a payment that is no longer wanted in `ending`
    `methods` says what each payment method allows, and `multiple_captures` books a hold in parts
"""
