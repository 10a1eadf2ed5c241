"""Checking and timing a GPU or a TPU."""
