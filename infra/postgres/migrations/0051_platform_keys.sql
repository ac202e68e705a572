-- In each shard but the first: a copy of its platform keys, which counts while that one is down.
CREATE TABLE platform_keys (
    digest     text COLLATE "C" PRIMARY KEY,
    id         text COLLATE "C" NOT NULL,
    is_revoked boolean NOT NULL,
    -- The epoch in which it was seen to work. A later one may have lost its revocation.
    epoch      bigint
);
