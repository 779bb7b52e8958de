"""Finding out what went wrong: the accuracy check, reproducer scripts and dumps."""
