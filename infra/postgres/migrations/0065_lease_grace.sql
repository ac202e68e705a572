-- Until `grace_until`, a holder that is still connected keeps its lease for `grace` past its end.
ALTER TABLE shard
    ADD grace       interval NOT NULL DEFAULT '0',
    ADD grace_until timestamptz NOT NULL DEFAULT '-infinity';
