-- Splits the inbox by how long its parts live. What a provider sent is written once, to tables whose
-- partitions are dropped when they expire. Only a small table changes as a webhook is processed.
--
-- A webhook's number is the day on which it arrived, counted from 1970, times a billion, plus its
-- place in that day. So a range of numbers is a range of time. Earlier releases counted from 1, and
-- their webhooks share the partitions that end in `_0`.

ALTER TABLE inbox RENAME TO inbox_before;
ALTER TABLE inbox_payloads RENAME TO inbox_payloads_0;
ALTER INDEX inbox_payloads_pkey RENAME TO inbox_payloads_0_pkey;
DROP TRIGGER IF EXISTS carried ON inbox_payloads_0;

CREATE TABLE inbox_events (
    number      bigint PRIMARY KEY,
    received_at bigint NOT NULL,
    provider    text COLLATE "C" NOT NULL,
    id          text COLLATE "C" NOT NULL,
    type        text COLLATE "C" NOT NULL,
    subject     text COLLATE "C" NOT NULL,
    -- How it ended. These stay NULL for the usual webhook, which is done at its first try.
    state       text COLLATE "C" CHECK (state IN ('done', 'ignored', 'canceled')),
    reason      text,
    tries       integer
) PARTITION BY RANGE (number);

CREATE TABLE inbox_payloads (
    number  bigint PRIMARY KEY,
    payload bytea NOT NULL,
    -- The dictionary that it is compressed with, if any: see `infra/inbox/payloads.py`.
    format  smallint
) PARTITION BY RANGE (number);
ALTER TABLE inbox_payloads ALTER payload SET STORAGE EXTERNAL;
ALTER TABLE inbox_payloads_0 ADD format smallint;
ALTER TABLE inbox_payloads ATTACH PARTITION inbox_payloads_0 FOR VALUES FROM (0) TO (7000000000000);
ALTER TABLE inbox_kept ADD format smallint;

-- The webhooks that may be processed again. The columns mean what they did in `inbox`.
CREATE TABLE inbox_unfinished (
    LIKE inbox_before INCLUDING DEFAULTS INCLUDING CONSTRAINTS,
    PRIMARY KEY (number)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);
CREATE INDEX ON inbox_unfinished (provider, due_at, number) WHERE due_at IS NOT NULL;
CREATE INDEX ON inbox_unfinished (provider, subject) WHERE early;
CREATE INDEX ON inbox_unfinished (state, number) WHERE state IN ('paused', 'dead');

-- Webhooks that were accepted for another shard while it was down.
CREATE TABLE inbox_spool (
    received_at bigint NOT NULL,
    -- It is -1 if that shard is not known yet.
    shard       integer NOT NULL,
    provider    text COLLATE "C" NOT NULL,
    id          text COLLATE "C" NOT NULL,
    type        text NOT NULL,
    subject     text NOT NULL,
    payload     bytea NOT NULL,
    reference   text,
    PRIMARY KEY (shard, provider, id)
);

-- No constraint can keep ids unique across partitions, so whoever adds webhooks takes this lock.
CREATE FUNCTION lock_inbox() RETURNS void LANGUAGE sql
RETURN pg_advisory_xact_lock('inbox_events'::regclass::oid::bigint);

-- Makes the partition for a number, unless it exists. Ids go by the week, because storing a webhook
-- searches each of their partitions.
CREATE FUNCTION add_inbox_partition(parent text, number bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    day bigint := number / 1000000000;
    days bigint := CASE WHEN day < 7000 THEN 7000 WHEN parent = 'inbox_events' THEN 7 ELSE 1 END;
    first bigint := day / days * days;
    child text := parent || '_' || first;
BEGIN
    PERFORM lock_inbox();
    IF to_regclass(child) IS NULL THEN
        -- Unlike `PARTITION OF`, attaching does not wait for readers, such as a backup.
        EXECUTE format('CREATE TABLE %I (LIKE %I INCLUDING CONSTRAINTS INCLUDING STORAGE)',
                       child, parent);
        EXECUTE format('ALTER TABLE %I ATTACH PARTITION %I FOR VALUES FROM (%s) TO (%s)',
                       parent, child, first * 1000000000, (first + days) * 1000000000);
    END IF;
END $$;

-- Drops a partition whose newest webhook has expired, and keeps its unfinished ones in a new one.
CREATE FUNCTION drop_inbox_partition(parent text, child text, before bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '200ms' AS $$
DECLARE
    newest bigint;
    has_finished boolean;
BEGIN
    -- A backup holds this lock, because its snapshot would not show the rows that are kept.
    IF NOT pg_try_advisory_xact_lock(hashtext(current_schema() || ' inbox partitions')) THEN
        RETURN;
    END IF;
    PERFORM lock_inbox();
    EXECUTE format('SELECT max(number) FROM %I', child) INTO newest;
    IF (SELECT received_at FROM inbox_events WHERE number = newest) >= before THEN
        RETURN;
    END IF;
    EXECUTE format('SELECT EXISTS (SELECT FROM %I WHERE number NOT IN'
                   ' (SELECT number FROM inbox_unfinished))', child) INTO has_finished;
    IF newest IS NOT NULL AND NOT has_finished THEN
        RETURN;
    END IF;
    EXECUTE format('LOCK ONLY %I, %I', parent, child);
    EXECUTE format('CREATE TEMPORARY TABLE kept_webhooks AS SELECT * FROM %I'
                   ' WHERE number = ANY(ARRAY(SELECT number FROM inbox_unfinished))', child);
    EXECUTE format('DROP TABLE %I', child);
    EXECUTE 'SELECT add_inbox_partition($1, number) FROM kept_webhooks LIMIT 1' USING parent;
    EXECUTE format('INSERT INTO %I TABLE kept_webhooks', parent);
    DROP TABLE kept_webhooks;
EXCEPTION WHEN lock_not_available OR undefined_table THEN
    -- Waiting would hold up new webhooks. The next purge tries again.
    RETURN;
END $$;

-- Returns the place in `webhooks` of each one that is new. `payloads` is one run of bytes, which
-- costs far less to send than an array.
CREATE FUNCTION store_webhooks(webhooks json, payloads bytea, format smallint, at bigint)
RETURNS integer[] LANGUAGE plpgsql
SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    first bigint := at / 86400000000 * 1000000000;
    last bigint;
    places integer[];
    providers text[];
BEGIN
    PERFORM lock_inbox();
    SELECT number INTO last FROM inbox_events WHERE number > first AND number < first + 1000000000
    ORDER BY number DESC LIMIT 1;
    IF last IS NULL OR to_regclass('inbox_payloads_' || first / 1000000000) IS NULL THEN
        PERFORM add_inbox_partition('inbox_events', first),
                add_inbox_partition('inbox_payloads', first);
    END IF;
    WITH fresh AS (
        SELECT coalesce(last, first) + row_number() OVER () AS number, given.*
        FROM json_to_recordset(webhooks)
        AS given (place int, provider text, id text, type text, subject text, start int, size int)
        WHERE (SELECT true FROM inbox_events AS known
               WHERE known.id = given.id AND known.provider = given.provider LIMIT 1) IS NULL
    ), events AS (
        INSERT INTO inbox_events SELECT number, at, provider, id, type, subject FROM fresh
    ), bodies AS (
        INSERT INTO inbox_payloads
        SELECT number, substring(payloads FROM start FOR size), store_webhooks.format FROM fresh
    ), due AS (
        INSERT INTO inbox_unfinished (number, received_at, due_at, provider, id, type, subject)
        SELECT number, at, at, provider, id, type, subject FROM fresh
    )
    SELECT array_agg(place), array_agg(DISTINCT provider) INTO places, providers FROM fresh;
    PERFORM pg_notify(current_schema() || '_inbox', provider) FROM unnest(providers) AS provider;
    RETURN coalesce(places, '{}');
END $$;

SELECT add_inbox_partition('inbox_events', 0) WHERE EXISTS (SELECT FROM inbox_before);
INSERT INTO inbox_events
SELECT number, received_at, provider, id, type, subject,
       CASE WHEN state IN ('ignored', 'canceled') THEN state END,
       CASE WHEN state IN ('done', 'ignored', 'canceled') THEN reason END,
       CASE WHEN state IN ('done', 'ignored', 'canceled') THEN nullif(tries, 0) END
FROM inbox_before;
INSERT INTO inbox_unfinished SELECT * FROM inbox_before
WHERE early OR due_at IS NOT NULL OR state IN ('waiting', 'paused', 'dead');
DROP TABLE inbox_before;
-- A hash index holds four bytes of each id, and a B-tree all of it.
CREATE INDEX ON inbox_events USING hash (id);
CREATE INDEX ON inbox_events USING hash (subject);

CREATE VIEW inbox AS
SELECT event.number, event.received_at, due_at, coalesce(retry_at, 0) AS retry_at,
       coalesce(unfinished.tries, event.tries, 0) AS tries, coalesce(early, false) AS early,
       event.provider, event.id, event.type, event.subject,
       coalesce(unfinished.state, event.state, 'done') AS state,
       CASE WHEN unfinished.number IS NULL THEN event.reason ELSE unfinished.reason END AS reason
FROM inbox_events AS event LEFT JOIN inbox_unfinished AS unfinished USING (number);

-- A change to a partition is now noted under its parent's name.
CREATE OR REPLACE FUNCTION note_change() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO changes (line) VALUES (
        coalesce(pg_partition_root(TG_RELID)::text, TG_TABLE_NAME) || translate(CASE TG_OP
        WHEN 'DELETE' THEN ' gone ' || (
            SELECT json_object_agg(key, value) FROM json_each(to_json(OLD)) WHERE key = ANY(TG_ARGV)
        )
        ELSE ' row ' || to_json(NEW) END, E'\n\r', '  '));
    RETURN NULL;
END $$;

-- A home must note every change from now on, even one made before it next takes its lease.
DO $$
DECLARE
    name text;
BEGIN
    FOR name IN SELECT unnest('{inbox_events,inbox_payloads,inbox_unfinished}'::text[])
                FROM shard WHERE role = 'home' LOOP
        EXECUTE format('CREATE TRIGGER carried AFTER INSERT OR UPDATE OR DELETE ON %I'
                       ' FOR EACH ROW EXECUTE FUNCTION note_change(number)', name);
    END LOOP;
END $$;
