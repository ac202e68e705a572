-- Disputes' evidence, sealed. It is written before the event that names it. Item 0 is the text and
-- the list of files, and each further item is a file. An item is cut into parts, so that no row is
-- too large to go to the standby.
CREATE TABLE dispute_evidence (
    item        integer NOT NULL,
    part        integer NOT NULL,
    parts       integer NOT NULL,
    dispute_id  text COLLATE "C" NOT NULL,
    evidence_id text COLLATE "C" NOT NULL,
    sealed      text NOT NULL,
    PRIMARY KEY (dispute_id, evidence_id, item, part)
);
ALTER TABLE dispute_evidence ALTER sealed SET STORAGE EXTERNAL;
