"""Unmodified agent programs as environments.

A program calls an OpenAI-compatible endpoint in the environment worker. `session.py` turns its calls into the ordinary
turns of an episode, so tokens are recorded as for any environment, and the program outlives a rollout worker.
"""
