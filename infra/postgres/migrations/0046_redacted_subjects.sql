-- The providers' ids of redacted payments. A later webhook about one of them loses its payload as
-- soon as it is processed.
CREATE TABLE inbox_redacted (
    -- A later webhook had no effect, and its payload is kept until the payment is at rest.
    has_payload boolean NOT NULL DEFAULT false,
    subject     text COLLATE "C" PRIMARY KEY,
    payment_id  text COLLATE "C" NOT NULL,
    -- The payment again, or the dispute whose evidence was redacted.
    redacted_id text COLLATE "C" NOT NULL
);
CREATE INDEX ON inbox_redacted (subject) WHERE has_payload;
