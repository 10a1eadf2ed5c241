"""Interpreting a table's columns as observations, actions, rewards and episodes."""
