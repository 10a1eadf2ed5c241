"""Environments: Gymnasium in this process or in workers, and Atari on ALE."""

from bellmax.envs.atari import NoopStarts, Protocol, Sticky
from bellmax.envs.base import Envs
from bellmax.envs.task import Task, make
from bellmax.spec import Spec

__all__ = ["Envs", "NoopStarts", "Protocol", "Spec", "Sticky", "Task", "make"]
