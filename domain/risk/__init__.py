"""How likely a payment is to be fraud, and what is done about it."""
