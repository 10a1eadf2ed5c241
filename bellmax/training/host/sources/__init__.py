"""The sources of batches on the host: a replay buffer, a rollout, and a data set."""
