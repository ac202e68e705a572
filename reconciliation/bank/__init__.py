"""Importing banks' statements, and matching them to the cash book.

The rules are in `domain.bank`. `spool` reads and checks whole files, `placing` finds where their
statements stand in the chain, `importer` claims the entries, and `matcher` follows up on them.
"""
