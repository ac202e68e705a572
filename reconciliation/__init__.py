"""Settlement readers, matching, cases and the checks of the books."""
