"""Gymnasium environments in this process or in workers, Atari games, and JAX environments.

`make` starts a vector environment, and `Task` does so with more options. Both give an `Envs`.
Subclass `DeviceEnv` to write an environment in JAX. In shapes, E is the number of environments and
A the number of actions.
"""

from bellmax.envs.atari_scores import human_normalized
from bellmax.envs.base import Envs
from bellmax.envs.device import DeviceEnv
from bellmax.envs.protocols import NoopStarts, Protocol, Sticky
from bellmax.envs.task import Task, make
from bellmax.spaces.spec import Spec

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
