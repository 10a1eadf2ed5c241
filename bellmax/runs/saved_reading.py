"""A resumed run reads its environment as it did when it was saved."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

from bellmax.config import Config
from bellmax.envs.images import choice_of
from bellmax.settings import override, python_values
from bellmax.spaces.spec import Spec

READING_SETTINGS = ("pictures", "masks")


def keep_reading(config: Config, record: Mapping[str, Any]) -> Config:
    """`config`, with whatever it leaves to Bellmax decided as in the run's `record`."""
    saved = record["settings"]
    if not config.env or config.env.name != saved["env"]:
        return config
    is_as_saved = python_values.encode(config.env_args) == saved["env_args"]
    if not is_as_saved and _through_json(config.env_args) == saved["env_args"]:
        # Earlier versions turned tuples and arrays into lists, and the run began with those.
        config = dataclasses.replace(config, env_args=saved["env_args"])
    if config.data:
        return config
    then = saved if "masks" in saved else _earlier_reading(config, Spec.from_json(record["spec"]))
    left_open = [name for name in READING_SETTINGS if getattr(config, name) == "auto"]
    return override(config, {name: then[name] for name in left_open if name in then})


def _earlier_reading(config: Config, spec: Spec) -> dict[str, Any]:
    """The settings that give `spec`, for a run from before they existed."""
    if config.protocol:
        return {}
    now, settings = config.task().spec, {}
    if choice_of(now) != choice_of(spec):
        settings["pictures"] = choice_of(spec)
    if now.masked and not spec.masked:
        settings["masks"] = False
        logging.getLogger("bellmax").warning(
            "This run began without the environment's action masks, and goes on without them. "
            "To use them, start a new run with another --out."
        )
    return settings


def _through_json(args: Mapping[str, Any]) -> Any:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return json.loads(json.dumps(args, default=lambda array: array.tolist()))
    return None
