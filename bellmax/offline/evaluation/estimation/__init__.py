"""The statistics of off-policy evaluation, which know nothing of runs."""
