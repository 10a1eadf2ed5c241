"""Observations, actions and masks as arrays, and the records that hold environment steps."""
