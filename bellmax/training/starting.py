"""Implements `--start_from`: initializes a new run with the weights of another."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.agents import Learner, units
from bellmax.agents.alignment import Alignment
from bellmax.agents.transfer import transfer
from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.errors import UserError, some
from bellmax.settings.base import Role
from bellmax.settings.tree import flatten, walk, with_former_values
from bellmax.settings.values import to_text
from bellmax.spaces.spec import Spec
from bellmax.storage import weights

_SCALE, _BOUND = "agent.reward_scale", "agent.normalize_returns"
_DUELING = "agent.dueling"

_log = logging.getLogger("bellmax")


def source_of(start_from: str, seed: int) -> str:
    """Returns the run to start from. In a folder of several seeds, it has the same seed."""
    folder = Path(start_from).expanduser()
    if not any(folder.glob("seed-*/config.json")):
        return start_from
    if not (folder / f"seed-{seed}").is_dir():
        raise UserError(
            f"{start_from} holds several seeds, but no seed-{seed}. Train the same seeds, or start "
            "them all from one of its runs."
        )
    return str(Path(start_from, f"seed-{seed}"))


def start(config: Config, learner: Learner, state: Any) -> tuple[Any, dict[str, Any]]:
    """Copies the source's weights into a fresh `state`, and returns it with a record of that."""
    assert config.start_from
    source = source_of(config.start_from, config.seed)
    header, trained = weights.read(source, config.start_checkpoint)
    record = header["config"]
    then, spec = with_former_values(Config, record["settings"]), Spec.from_json(record["spec"])
    trained, is_converted = _in_new_units(trained, record, then, config)
    alignment = Alignment(learner, spec)
    result = transfer(state, trained, alignment)
    if not result.taken:
        raise UserError(
            f"No layer of {source} fits this network, so nothing would be taken. Keep its agent "
            "and its torso, or leave out --start_from."
        )
    converted = (_SCALE, _BOUND) if is_converted else ()
    differing = [name for name in _differing(then, config, "network") if name not in converted]
    if then.get(_DUELING) and _DUELING not in flatten(config):  # The value stream is left behind.
        differing.append(_DUELING)
    if differing:
        _log.warning(
            "%s was trained with %s, so what it has learned may not fully carry over.",
            source,
            some([f"--{name}={to_text(then[name])}" for name in differing]),
        )
    if alignment.is_positional and spec.obs_shape == learner.spec.obs_shape:
        _log.warning(
            "No feature of %s has the same name here, so they are matched by position.", source
        )
    return result.state, {
        "from": source,
        "steps": header["steps"],
        "taken": result.taken,
        "fresh": result.fresh,
        "keeps_scaling": result.keeps_scaling,
    }


def describe(record: Mapping[str, Any]) -> str:
    """Summarizes the record that `start` returned."""
    taken, fresh = record["taken"], record["fresh"]
    layers = f"{len(taken)} of {len(taken) + len(fresh)}" if fresh else f"all {len(taken)}"
    step = "" if record["steps"] is None else f" at step {record['steps']:,}"
    text = f"Starting from {record['from']}{step}: took {layers} layers"
    text += " and the observation normalization." if record["keeps_scaling"] else "."
    if fresh:
        text += f" These do not fit, and start afresh: {some(fresh)}."
    return text


def _in_new_units(
    trained: dict[str, Any], record: Mapping[str, Any], then: Mapping[str, Any], config: Config
) -> tuple[dict[str, Any], bool]:
    """Converts the source's values to this run's scale of rewards, and says whether that worked."""
    agent = config.agent
    if _SCALE not in then or _SCALE not in flatten(config):  # Behaviour cloning has no values.
        return trained, True
    converted, factor = units.convert(trained, then, agent)
    if factor == 1:
        # Without inherited statistics, the first update finds a unit that the network never had.
        return converted, bool(then.get(_BOUND)) or not units.return_bound(agent)
    is_rescaled = agent.reward_scale != then[_SCALE] and not units.is_same_scale(factor)
    if is_rescaled and _is_other_task(record, then, config):
        return trained, True  # The scale was chosen for other rewards, which the outputs now suit.
    if not units.has_linear_outputs(then, agent):
        return converted, False
    return converted | {"params": units.scale_outputs(trained["params"], factor)}, True


def _is_other_task(record: Mapping[str, Any], then: Mapping[str, Any], config: Config) -> bool:
    """Checks for another data set or another environment. Logs count as their environment's."""
    if config.data or then["data"]:
        is_offline = bool(config.data and then["data"])
        return is_offline and record.get("fingerprint") != Dataset(str(config.data)).fingerprint
    return bool(_differing(then, config, "task"))


def _differing(then: Mapping[str, Any], config: Config, role: Role) -> list[str]:
    """Names the settings with this `role` whose values differ from the source's."""
    return [
        name
        for name, field, value in walk(config)
        if field.role == role and then.get(name, value) != value
    ]
