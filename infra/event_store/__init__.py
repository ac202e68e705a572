"""The event store: each shard's append-only, hash-chained log, and its single writer.

A command goes through `routing` to its shard, through `shard` to the process that holds the shard's
lease, and there through `writer`, which decides it, to `postgres`, which appends its events. In a
paired region, `releases` then holds the answer until Kafka has them.

`packing` says how an event is stored, `appending` writes that, and `feed` reads it.

The fence stops a writer that has been replaced from appending. It is in the database:

- The SQL function `fence()`, in `infra/postgres/migrations/0071_compact_log_guards.sql`, runs on
  every insert into `event_log`. It rejects the whole batch unless its term, epoch and position
  are the shard's current ones. The term rises whenever a process takes the lease, and the epoch
  whenever another region or a restored copy takes over.
- The trigger `region_fence`, in `0007_regions.sql`, also rejects it if the region is no longer
  the home, which is the one of a pair that takes payments, or if its lease on that role has
  expired.
- `PostgresLease.append`, in `postgres.py` here, turns either rejection into `FencedError`, which
  stops the writer.
"""
