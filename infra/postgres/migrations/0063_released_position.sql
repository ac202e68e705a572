-- How far a home's writer had released the log when it last renewed the region's lease.
ALTER TABLE shard ADD released bigint NOT NULL DEFAULT 0;
