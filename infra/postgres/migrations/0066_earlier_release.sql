-- The other region of a pair runs 0.2.0 until it says otherwise: see
-- infra/regions/earlier_release.py.
ALTER TABLE region ADD other_is_earlier boolean NOT NULL DEFAULT false;
UPDATE region SET other_is_earlier = true FROM shard WHERE role <> 'alone';

-- A standby on 0.2.0 would store later changes without their new columns. It stops at a table that
-- it does not know, until it is upgraded. For any other standby, this change deletes nothing.
INSERT INTO changes (line) SELECT 'secret_keys gone {"number": -1}' FROM shard WHERE role = 'home';
