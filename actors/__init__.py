"""Thin Ray shells around the packages below, with their placement and supervision. The only importer of Ray."""
