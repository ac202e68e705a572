-- The counterparty and the text of each statement entry that is a case, sealed. They may be
-- personal data, so they stay out of the log, and a row is erased once its case has ended.
CREATE TABLE bank_entry_details (
    stored_at timestamptz NOT NULL DEFAULT now(),
    id        text COLLATE "C" PRIMARY KEY,
    sealed    text NOT NULL
);
