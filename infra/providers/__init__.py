"""One folder per provider protocol, and what they share."""
