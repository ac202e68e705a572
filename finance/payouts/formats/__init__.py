"""The files that banks take: each format is written here, and read back after a loss of data.

Their bytes are a stored format, because a batch's file is checked against its first digest.
"""
