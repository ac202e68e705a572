"""A payment, its attempts at providers, and every decision about them.

`payment` and `attempt` are the aggregates, and a `PaymentFile` is one payment with its attempts.
A command that changes one lays its file on a `Desk`, records what it has to say, and ends with
`advance`, which does whatever has become due. A call to a provider leaves the desk as an `Errand`,
and its answer comes back as another command.

    commands come from      a merchant (`commands`), a worker (`recovery`), a provider (`reports`)
                            or an operator (`operators`)
    attempts are begun in   `authorizing`, `reauthorizing` and `operations`
    their outcome is in     `answers`, which says what it means, and `results`, which books it
    doubt is ended in       `unknowns`, and a payment that is not wanted in `ending`
"""
