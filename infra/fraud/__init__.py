"""The fraud vendor's adapter, and what is kept of shoppers outside the log."""
