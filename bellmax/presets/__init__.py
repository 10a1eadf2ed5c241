"""Tuned settings for each agent and kind of environment, and how they combine with a user's."""

from bellmax.presets.resolve import base_config, configure, env_arguments, expand, is_offline
from bellmax.presets.table import PRESETS, Preset

__all__ = ["PRESETS", "Preset", "base_config", "configure", "env_arguments", "expand", "is_offline"]
