"""A PostgreSQL server that belongs to one installation and runs only while it is used."""
