"""The rules for reconciling the ledger with providers' settlement files.

Each line of a file is first claimed (`claims`, `claiming`), so that it is booked only once,
and is allocated (`allocation`) to a payment, to an account or to a case.

A line that is allocated to a payment goes through three steps in the merchant's book: match
(`matching`), apply (`applying`) and post (`posting`). The result is then recorded with the claim
(`results`).

Each line has a shard that claims it (`spreading`). A line that needs a case or an account goes on
to the house book (`handover`), which also has the sums of each batch (`batch_parts`).

A line that fits nowhere opens a case, and so does an item that no line settles (`gaps`). Operators
close cases (`cases`) with `resolutions`. See docs/reconciliation.md.
"""
