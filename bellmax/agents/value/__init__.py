"""Q-learning from a replay: the settings, the one update, and the named agents."""
