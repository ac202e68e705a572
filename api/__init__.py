"""The ways in, HTTP and the command line, and the one place where parts are wired."""
