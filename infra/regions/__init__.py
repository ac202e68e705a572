"""A home and its standby: the lease between them, copying, promotion and rejoining."""
