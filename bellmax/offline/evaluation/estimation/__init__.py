"""The statistics of off-policy evaluation. Nothing here depends on runs."""
