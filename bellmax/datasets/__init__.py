"""Data sets on disk: their format, writing them, and reading batches from them."""

from bellmax.datasets.bridge import Bridge
from bellmax.datasets.dataset import Dataset
from bellmax.datasets.episodes import Episodes
from bellmax.datasets.writer import Writer

__all__ = ["Bridge", "Dataset", "Episodes", "Writer"]
