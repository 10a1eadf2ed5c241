import pytest

from bellmax.runs import recorder


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Skips drawing `curve.png`, which takes longer than a tiny run's training."""
    monkeypatch.setattr(recorder, "_write_summary_and_curve", recorder._write_summary)
