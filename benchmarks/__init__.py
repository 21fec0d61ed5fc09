"""Measurements of Offbeat against its peers and against itself: `python -m benchmarks --help`."""
