"""The webhook inbox in PostgreSQL."""
