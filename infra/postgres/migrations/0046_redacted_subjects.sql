-- The providers' ids of redacted payments. A later webhook about one of them loses its payload as
-- soon as it is processed.
CREATE TABLE inbox_redacted (subject text COLLATE "C" PRIMARY KEY);
