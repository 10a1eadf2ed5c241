"""The actor-critic agents: their settings, their update, and a next-observation loss."""
