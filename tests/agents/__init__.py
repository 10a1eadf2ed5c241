import pytest


def exhaustive(*values):
    """Marks a parameter case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
