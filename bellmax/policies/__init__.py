"""A trained policy, its evaluation and its videos."""
