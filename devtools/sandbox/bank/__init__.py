"""A bank that holds the platform's accounts, pays its files, and answers as a real one does."""
