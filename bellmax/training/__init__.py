"""Loops, evaluation, and the driver that keeps a run safe on disk."""

from bellmax.training.compiled.loop import CompiledLoop
from bellmax.training.config import Config
from bellmax.training.host import HostLoop
from bellmax.training.offline import OfflineLoop

__all__ = ["CompiledLoop", "Config", "HostLoop", "OfflineLoop"]
