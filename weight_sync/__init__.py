"""Weight versions: diff, code, verify and apply them, and load any of them as a model."""
