"""A run's life on disk: starting, recording, stopping, resuming and reading it."""
