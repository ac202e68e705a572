-- The log's compact, partitioned form. `infra/event_store/compacting.py` then copies `events` into
-- it, and 0071 replaces that table by a view. All three steps are one transaction.
LOCK TABLE events;

-- Earlier events of a topic, against which later ones are compressed. Each region makes its own.
CREATE TABLE event_samples (
    number   integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    topic    text COLLATE "C" NOT NULL,
    content  bytea NOT NULL,
    -- An event's hash covers only those bytes of a sample that the event uses.
    checksum bytea NOT NULL
);
COMMENT ON TABLE event_samples IS 'local';

CREATE FUNCTION sample_checksum(topic text, content bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(sha256(convert_to(topic, 'UTF8')) || content);

-- `infra/event_store/packing.py` describes the columns. None is nullable, because a single NULL
-- would add 8 bytes to the row's header.
CREATE TABLE event_log (
    position    bigint PRIMARY KEY WITH (fillfactor = 100),
    sequence    bigint NOT NULL,
    recorded_at bigint NOT NULL,
    version     bigint NOT NULL,
    term        integer NOT NULL,
    epoch       integer NOT NULL,
    sample      integer NOT NULL,
    ends_commit boolean NOT NULL,
    stream      text COLLATE "C" NOT NULL,
    topic       text COLLATE "C" NOT NULL,
    claim_key   bytea NOT NULL,
    hash        bytea NOT NULL,
    body        bytea NOT NULL
) PARTITION BY RANGE (position);
ALTER TABLE event_log ALTER body SET STORAGE EXTERNAL;
COMMENT ON TABLE event_log IS 'local';

-- PostgreSQL has no index across partitions, so this table is one. The fence fills it. If two
-- digests ever collided, the later event would be refused; none can be mistaken for another.
CREATE TABLE event_keys (
    position   bigint NOT NULL,
    stream_key uuid NOT NULL,
    claim_key  bytea
) WITH (autovacuum_freeze_min_age = 0);
COMMENT ON TABLE event_keys IS 'local';

-- 88 bits of the stream's digest, and 40 of the version, so a stream's keys are adjacent and in order.
CREATE FUNCTION stream_key(stream text, version bigint) RETURNS uuid LANGUAGE sql STABLE
RETURN encode(
    substr(sha256(convert_to(stream, 'UTF8')), 1, 11) || substr(int8send(version), 4), 'hex'
)::uuid;

-- The same for a book and for each of its streams. No two books share one: see `one_book_per_key`.
CREATE FUNCTION book_key(id text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(CASE WHEN id = 'house' THEN '000000000000' ELSE substr(id, 5, 12) END, 0);

CREATE FUNCTION book_of(stream text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN substr(stream, 5, 12) = '000000000000' THEN 'house'
            ELSE 'mer_' || substr(stream, 5, 12) END;

CREATE FUNCTION events_per_partition() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 200000000;

-- Makes the partition for this position and the one after it, and returns the position at which to
-- call it again. Attaching needs no lock that a reader, a backup or an append holds. If something
-- else has the lock it does not wait, since a whole partition is left in which to try again.
CREATE FUNCTION extend_log(reached bigint) RETURNS bigint LANGUAGE plpgsql
SET search_path FROM CURRENT AS $$
DECLARE
    size bigint := events_per_partition();
    number bigint;
    name text;
BEGIN
    FOREACH number IN ARRAY ARRAY[reached / size, reached / size + 1] LOOP
        name := 'event_log_' || number;
        CONTINUE WHEN to_regclass(name) IS NOT NULL;
        LOCK TABLE ONLY event_log IN SHARE UPDATE EXCLUSIVE MODE NOWAIT;
        -- Another session may have made it just before the lock was free.
        CONTINUE WHEN to_regclass(name) IS NOT NULL;
        -- A statement that names a partition does not fire its parent's triggers.
        EXECUTE format($ddl$
            CREATE TABLE %1$I (LIKE event_log INCLUDING STORAGE) WITH (autovacuum_freeze_min_age = 0);
            COMMENT ON TABLE %1$I IS 'local';
            CREATE UNIQUE INDEX %1$s_one_event_per_sequence ON %1$I (book_key(stream), sequence)
                WITH (fillfactor = 100);
            CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON %1$I
                FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
            CREATE TRIGGER fence AFTER INSERT ON %1$I REFERENCING NEW TABLE AS appended
                FOR EACH STATEMENT EXECUTE FUNCTION fence();
            ALTER TABLE event_log ATTACH PARTITION %1$I FOR VALUES FROM (%2$s) TO (%3$s)
        $ddl$, name, coalesce(nullif(number * size, 0)::text, 'MINVALUE'), (number + 1) * size);
    END LOOP;
    RETURN (reached / size + 1) * size;
EXCEPTION WHEN lock_not_available THEN
    RETURN reached;
END $$;

SELECT extend_log(0);
