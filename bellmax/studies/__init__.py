"""Sweeps, hyperparameter searches, and reports that compare their runs."""
