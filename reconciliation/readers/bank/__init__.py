"""Banks' files, read into statements and answers. No database is involved."""
