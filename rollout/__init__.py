"""Sampling: engines behind one protocol, and the episode loop."""
