"""The event store, the writer, provider adapters, settings and private PostgreSQL."""
