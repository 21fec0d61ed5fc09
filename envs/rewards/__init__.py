"""Rewards. One that fails, or gives no number, leaves the episode unscored: it never counts as a wrong answer."""
