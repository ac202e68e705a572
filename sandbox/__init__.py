"""A separate program that plays the providers and keeps books of its own."""
