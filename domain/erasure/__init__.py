"""Redaction: erasing the personal data of a payment, a dispute's evidence or a merchant."""
