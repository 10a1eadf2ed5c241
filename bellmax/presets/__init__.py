"""Tuned hyperparameters for each agent and kind of task, and how they combine with the user's."""

from bellmax.presets.resolve import base_config, configure, env_arguments, expand, is_offline
from bellmax.presets.table import PRESETS, Preset

__all__ = ["PRESETS", "Preset", "base_config", "configure", "env_arguments", "expand", "is_offline"]
