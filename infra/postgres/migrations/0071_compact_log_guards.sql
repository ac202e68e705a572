-- `event_log` now has every event. It gets its guards, and `events` becomes a view of it.
ALTER TABLE events RENAME TO plain_events;

-- The fence. It is a trigger so that no way of inserting can go round it. It runs after the rows
-- are in, so the shard's row is locked only while the server works, never while it waits for a
-- client that may have frozen. It reads no partition, so their number costs it nothing.
CREATE OR REPLACE FUNCTION fence() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    batch record;
    all_advanced boolean;
BEGIN
    SELECT count(*) AS events, min(position) AS first, max(position) AS last,
           min(term) AS term, max(term) AS highest_term,
           min(epoch) AS epoch, max(epoch) AS highest_epoch
    INTO batch FROM appended;
    IF batch.events = 0 THEN
        RETURN NULL;
    END IF;

    UPDATE shard SET position = batch.last, lease_until = clock_timestamp() + lease
    WHERE only_row AND holder IS NOT NULL
      AND term = batch.term AND term = batch.highest_term
      AND epoch = batch.epoch AND epoch = batch.highest_epoch
      AND position = batch.first - 1 AND position + batch.events = batch.last;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'fenced: the lease term, epoch or position is stale' USING ERRCODE = 'CF001';
    END IF;

    -- Each book must go on from its head with no gap or repeat. Across partitions, that is what
    -- keeps one event for each sequence.
    WITH keyed AS (
        INSERT INTO event_keys
        SELECT position, stream_key(stream, version), nullif(claim_key, '') FROM appended
    ), runs AS (
        SELECT book_of(stream) AS book, count(*) AS events, count(DISTINCT sequence) AS sequences,
               min(sequence) AS first, max(sequence) AS last,
               min(recorded_at) AS began_at, max(recorded_at) AS ended_at,
               (array_agg(hash ORDER BY sequence DESC))[1] AS hash
        FROM appended GROUP BY 1
    ), advanced AS (
        INSERT INTO books
        SELECT runs.book, batch.epoch, runs.last, runs.ended_at, runs.hash FROM runs
        LEFT JOIN LATERAL (SELECT * FROM books WHERE book = runs.book LIMIT 1) AS known ON true
        WHERE runs.first = coalesce(known.sequence, 0) + 1
          AND runs.last - runs.first + 1 = runs.events AND runs.sequences = runs.events
          AND batch.epoch >= coalesce(known.epoch, 0)
          AND runs.began_at >= coalesce(known.recorded_at, 0)
        ON CONFLICT (book) DO UPDATE
        SET epoch = excluded.epoch, sequence = excluded.sequence,
            recorded_at = excluded.recorded_at, hash = excluded.hash
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM advanced) = (SELECT count(*) FROM runs) INTO all_advanced;
    IF NOT all_advanced THEN
        RAISE EXCEPTION 'fenced: a book''s epoch or head is stale' USING ERRCODE = 'CF001';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER fence AFTER INSERT ON event_log REFERENCING NEW TABLE AS appended
    FOR EACH STATEMENT EXECUTE FUNCTION fence();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON event_log
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON event_keys
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON event_samples
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

-- The rows of these streams, each after the version at the same place in `after`. The second query
-- is planned for the positions that were found, so it opens and locks only their partitions.
CREATE FUNCTION stream_rows(streams text[], after bigint[] DEFAULT '{}') RETURNS SETOF event_log
LANGUAGE plpgsql STABLE ROWS 10
SET search_path FROM CURRENT SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    positions bigint[] := ARRAY(
        SELECT position FROM unnest(streams, after) AS wanted (stream, version), LATERAL (
            SELECT position FROM event_keys
            WHERE stream_key > stream_key(stream, coalesce(version, 0))
              AND stream_key <= stream_key(stream, 1099511627775) OFFSET 0
        ) AS found
    );
BEGIN
    IF positions <> '{}' THEN
        RETURN QUERY EXECUTE 'SELECT * FROM event_log WHERE position = ANY($1) AND stream = ANY($2)'
            USING positions, streams;
    END IF;
END $$;

-- An event's actor, claim and state, for SQL that reads `events`. It does what `unpack` does in
-- `infra/event_store/packing.py`, much more slowly. An LZ4 block is a series of sequences: a token
-- with two lengths, some literal bytes, and the distance back to bytes that are to be repeated.
CREATE FUNCTION unpack_body(body bytea, stream text, recorded_at bigint, sample bytea)
RETURNS bytea[] LANGUAGE plpgsql STABLE PARALLEL SAFE COST 1000 AS $$
DECLARE
    -- This reads a large body from its TOAST table once, instead of for every byte.
    plain bytea := body || '';
    output bytea := convert_to(stream || recorded_at, 'UTF8') || sample;
    start integer := length(output);
    at integer := 0;
    token integer;
    size integer;
    distance integer;
BEGIN
    IF sample IS NOT NULL THEN
        LOOP
            token := get_byte(plain, at);
            size := token >> 4;
            at := at + 1;
            WHILE size % 255 = 15 LOOP
                size := size + get_byte(plain, at);
                at := at + 1;
                EXIT WHEN get_byte(plain, at - 1) < 255;
            END LOOP;
            output := output || substr(plain, at + 1, size);
            at := at + size + 2;
            EXIT WHEN at > length(plain);
            distance := get_byte(plain, at - 2) + 256 * get_byte(plain, at - 1);
            size := (token & 15) + 4;
            WHILE size % 255 = 19 LOOP
                size := size + get_byte(plain, at);
                at := at + 1;
                EXIT WHEN get_byte(plain, at - 1) < 255;
            END LOOP;
            -- A repeat can run into its own output.
            WHILE size > distance AND distance > 0 LOOP
                output := output || substr(output, length(output) - distance + 1);
                size := size - distance;
                distance := 2 * distance;
            END LOOP;
            output := output || substr(output, length(output) - distance + 1, size);
        END LOOP;
        plain := substr(output, start + 1);
    END IF;
    at := position('\x00' IN plain);
    size := position('\x00' IN substr(plain, at + 1));
    RETURN ARRAY[
        substr(plain, 1, at - 1), nullif(substr(plain, at + 1, size - 1), ''), substr(plain, at + size + 1)
    ];
END $$;

CREATE FUNCTION sample_content(sample integer) RETURNS bytea LANGUAGE sql STABLE
RETURN (SELECT content FROM event_samples WHERE number = sample);

-- A query unpacks only the columns that it names. Of its conditions, those on `position` and on
-- `(book_key(stream), sequence)` reach an index. `stream_events` finds streams.
CREATE VIEW events AS
SELECT position, term::bigint, sequence, epoch::bigint, recorded_at, version, ends_commit,
       book_of(stream) AS book, stream,
       coalesce(nullif(topic, ''), (SELECT topic FROM event_samples WHERE number = sample)) AS topic,
       convert_from((unpack_body(body, stream, recorded_at, sample_content(sample)))[1], 'UTF8')
           COLLATE "default" AS actor,
       convert_from((unpack_body(body, stream, recorded_at, sample_content(sample)))[2], 'UTF8')
           COLLATE "C" AS claim,
       (unpack_body(body, stream, recorded_at, sample_content(sample)))[3] AS state, hash
FROM event_log;

CREATE FUNCTION stream_events(streams text[]) RETURNS SETOF events LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM events WHERE position = ANY(ARRAY(SELECT position FROM stream_rows(streams)));
END;

-- Whoever could read the table can read the view, and what its functions read.
DO $$
DECLARE
    reader text;
BEGIN
    FOR reader IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl)
        WHERE oid = 'plain_events'::regclass AND privilege_type = 'SELECT'
    LOOP
        EXECUTE 'GRANT SELECT ON events, event_log, event_keys, event_samples TO ' || reader;
    END LOOP;
END $$;
DROP TABLE plain_events;

INSERT INTO event_keys
SELECT position, stream_key(stream, version), nullif(claim_key, '') FROM event_log;
ALTER TABLE event_keys ADD CONSTRAINT one_event_per_version PRIMARY KEY (stream_key);
CREATE UNIQUE INDEX one_event_per_claim ON event_keys (claim_key) WHERE claim_key IS NOT NULL;
CREATE UNIQUE INDEX one_book_per_key ON books (book_key(book));
