-- What is to be read from providers, and what has been. Times are microseconds.
CREATE TABLE fetches (
    -- An `hour` of balance transactions, the lines of a `payout`, or a `report`.
    kind          text NOT NULL,
    provider      text COLLATE "C" NOT NULL,
    id            text COLLATE "C" NOT NULL,
    -- When the hour begins, or when the payout or report became known.
    since         bigint NOT NULL,
    -- Where a report was announced. A report that only a gap in the numbers implies has none.
    url           text,
    -- When it is next read, if ever.
    due_at        bigint,
    -- When the last reading that succeeded began.
    read_at       bigint,
    -- The last file that it gave. If the log lacks that file, the row is ahead of the log.
    file_id       text COLLATE "C",
    failures      integer NOT NULL DEFAULT 0,
    failing_since bigint,
    error         text,
    -- Who gave it up, and why.
    skipped       text,
    PRIMARY KEY (provider, id)
);
CREATE INDEX ON fetches (provider, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ON fetches (provider, kind, since);

-- Work that is done without a person, for as long as it cannot go on. Any process can show it.
CREATE TABLE waiting_work (
    work    text PRIMARY KEY,
    since   bigint NOT NULL,
    summary text NOT NULL,
    reasons text[] NOT NULL
);
