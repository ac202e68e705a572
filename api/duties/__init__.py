"""The workers of a serving process.

A module's `shard_duties(service)` run wherever each shard's lease is held, and its
`duties(service)` only where the first shard's is.
"""
