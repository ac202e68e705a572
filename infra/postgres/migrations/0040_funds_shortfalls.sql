-- What the last proof of funds found missing, so that any process can raise the alert. It is worked
-- out again every minute, so a standby or a restored copy needs none of it.
CREATE TABLE funds_shortfalls (
    currency text PRIMARY KEY,
    amount   numeric NOT NULL
);
