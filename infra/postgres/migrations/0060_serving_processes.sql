-- Each provider's circuit breaker, as the region's processes share it. Another region reaches
-- providers over another network, so it keeps its own.
CREATE TABLE breakers (
    provider text PRIMARY KEY,
    state    jsonb NOT NULL
) WITH (fillfactor = 10);
COMMENT ON TABLE breakers IS 'local';

-- In the first shard: what each serving process serves, and the reloads that it was asked for.
CREATE TABLE serving_processes (
    -- Also the application_name of its connection.
    id       text PRIMARY KEY,
    seen_at  timestamptz NOT NULL DEFAULT now(),
    asked    integer NOT NULL,
    answered integer NOT NULL,
    shards   integer NOT NULL,
    host     text NOT NULL,
    pid      integer NOT NULL,
    folder   text NOT NULL,
    settings text NOT NULL,
    digests  jsonb NOT NULL,
    refusal  text
) WITH (fillfactor = 10);
COMMENT ON TABLE serving_processes IS 'local';
