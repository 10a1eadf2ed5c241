"""Replay buffers in NumPy, uniform and prioritized, and the settings that choose one."""

from bellmax.replay.prioritized import PrioritizedReplay
from bellmax.replay.ring import Replay
from bellmax.replay.sampling import Prioritized, Sampling, Uniform
from bellmax.replay.sum_tree import SumTree
from bellmax.spaces.steps import Batch, StepSequence, Transition

__all__ = [
    "Batch",
    "Prioritized",
    "PrioritizedReplay",
    "Replay",
    "Sampling",
    "StepSequence",
    "SumTree",
    "Transition",
    "Uniform",
]
