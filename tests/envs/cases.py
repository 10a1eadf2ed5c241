import pytest


def with_exhaustive(usual, further):
    """Joins the cases that `make test` runs with those that only `make test-all` runs."""
    values = (case if isinstance(case, tuple) else (case,) for case in further)
    return [*usual, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in values)]
