"""Our own bank accounts: what the bank says of them, and how that is matched to the cash book."""
