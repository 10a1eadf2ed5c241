"""Comparing runs: statistics over seeds and tasks, figures, tables and a page."""
