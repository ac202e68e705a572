"""Fetching settlement lines from providers. What is fetched is imported like any other file."""
