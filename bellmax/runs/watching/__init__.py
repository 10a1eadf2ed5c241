"""Monitoring a run: early stopping, callbacks and experiment trackers."""
