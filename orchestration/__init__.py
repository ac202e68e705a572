"""Use cases and workers, written against protocols that `infra` implements."""
