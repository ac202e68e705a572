"""Providers' settlement files, read into lines. No database is involved."""
