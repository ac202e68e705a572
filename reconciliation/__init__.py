"""Finance's work on the books: settlement files, payouts, closes, reports and audits."""
