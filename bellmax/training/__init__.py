"""Loops, evaluation, and the driver that keeps a run safe on disk."""

from bellmax.config import Config
from bellmax.training.compiled.loop import CompiledLoop
from bellmax.training.host.offline import OfflineLoop
from bellmax.training.host.online import HostLoop

__all__ = ["CompiledLoop", "Config", "HostLoop", "OfflineLoop"]
