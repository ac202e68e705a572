"""The PostgreSQL settings of the private cluster."""

import sys

from infra.postgres.cluster.folder import PORT

# Given on the command line at every start, where no configuration file can weaken them.
FIXED = {
    "listen_addresses": "",
    "port": str(PORT),
    # Relative to the data folder, so that the socket binds however long the real path is.
    "unix_socket_directories": "..",
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "synchronous_commit": "on",
    "full_page_writes": "on",
    # An ERROR's text, its DETAIL and its statement all quote data. The client still gets them.
    "log_min_messages": "log",
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
    "log_statement": "none",
    "log_min_duration_statement": "-1",
    "log_parameter_max_length": "0",
    # One file for each day of the week, overwritten a week later.
    "logging_collector": "on",
    "log_directory": "../log",
    "log_filename": "%a.log",
    "log_rotation_age": "1d",
    "log_rotation_size": "0",
    "log_truncate_on_rotation": "on",
}
if sys.platform == "darwin":
    # On macOS, a plain fsync leaves the data in the drive's cache.
    FIXED["wal_sync_method"] = "fsync_writethrough"

# Written to postgresql.conf once, so that an operator can change them.
TUNING = """
# Counterfoil: an append-heavy ledger on a small machine.
max_connections = 600                # each process has a pool for each shard
shared_buffers = 256MB
work_mem = 16MB
wal_buffers = 16MB
max_wal_size = 2GB                   # fewer checkpoints, so fewer whole pages in the WAL
checkpoint_timeout = 15min
random_page_cost = 1.1
jit = off                            # compiling takes longer than these queries do
max_parallel_workers_per_gather = 0  # the other cores belong to the service
log_checkpoints = off
"""
