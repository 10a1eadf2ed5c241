"""The host, compiled and offline loops. They train an agent, and write nothing to disk."""

from bellmax.config import Config
from bellmax.training.compiled.loop import CompiledLoop
from bellmax.training.host.offline import OfflineLoop
from bellmax.training.host.online import HostLoop

__all__ = ["CompiledLoop", "Config", "HostLoop", "OfflineLoop"]
