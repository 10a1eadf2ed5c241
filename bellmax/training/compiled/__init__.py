"""The compiled loop: environments, replay buffer and updates in one XLA program."""
