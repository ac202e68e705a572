ALTER TABLE region
    -- How often the home has asked this standby to renew its lease.
    ADD renewals   bigint NOT NULL DEFAULT 0,
    -- Names the home's last renewals, here and at the witness, as the standby's server saw them.
    ADD silent_since text,
    -- For how many microseconds it had then seen no other.
    ADD silent_for bigint NOT NULL DEFAULT 0;
