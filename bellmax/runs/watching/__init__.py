"""Monitoring a run: evaluations, early stopping, callbacks and experiment trackers."""
