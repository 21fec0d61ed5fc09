"""Sampling: engines behind one protocol, chat rendering and the episode loop."""
