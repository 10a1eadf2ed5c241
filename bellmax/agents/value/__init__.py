"""Q-learning from a replay buffer: the settings, the one update, and the named agents."""
