"""Environments: Gymnasium in this process or in workers, Atari on ALE, and JAX ones."""

from bellmax.envs.atari import NoopStarts, Protocol, Sticky
from bellmax.envs.atari_scores import human_normalized
from bellmax.envs.base import Envs
from bellmax.envs.device import DeviceEnv
from bellmax.envs.task import Task, make
from bellmax.spec import Spec

__all__ = [
    "DeviceEnv",
    "Envs",
    "NoopStarts",
    "Protocol",
    "Spec",
    "Sticky",
    "Task",
    "human_normalized",
    "make",
]
