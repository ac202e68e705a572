"""Proving the books against providers' settlement files. See docs/reconciliation.md."""
