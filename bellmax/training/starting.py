"""Implements `--start_from`: initializes a new run with the weights of another."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.agents.transfer import transfer
from bellmax.config import Config
from bellmax.errors import UserError, some
from bellmax.settings.tree import walk, with_former_values
from bellmax.settings.values import to_text
from bellmax.spaces.spec import Spec
from bellmax.storage import weights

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


def start(config: Config, spec: Spec, state: Any) -> tuple[Any, dict[str, Any]]:
    """Copies the source's weights into a fresh `state`, and returns it with a record of that."""
    assert config.start_from
    source = source_of(config.start_from, config.seed)
    header, trained = weights.read(source, config.start_checkpoint)
    result = transfer(state, trained)
    if not result.taken:
        raise UserError(
            f"No layer of {source} fits this network, so nothing would be taken. Keep its agent "
            "and its torso, or leave out --start_from."
        )
    _warn_of_other_settings(
        source, with_former_values(Config, header["config"]["settings"]), config
    )
    _warn_of_other_order(source, Spec.from_json(header["config"]["spec"]), spec)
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


def _warn_of_other_settings(source: str, then: Mapping[str, Any], config: Config) -> None:
    """Warns if a setting that the weights depend on differs from the source's."""
    differing = [
        name
        for name, field, value in walk(config)
        if field.role == "network" and then.get(name, value) != value
    ]
    if differing:
        _log.warning(
            "%s was trained with %s, so what it has learned may not fully carry over.",
            source,
            some([f"--{name}={to_text(then[name])}" for name in differing]),
        )


def _warn_of_other_order(source: str, then: Spec, now: Spec) -> None:
    """Warns if inputs or actions have the same shapes as the source's, but other meanings."""
    if then.lists_actions and then.num_actions == now.num_actions:
        before, after = ([str(s.action(i)) for i in range(s.num_actions)] for s in (then, now))
        if before != after:
            _log.warning(
                "%s has the actions %s, which are taken to be %s, in that order.",
                source,
                some(before),
                some(after),
            )
    is_comparable = bool(then.columns) == bool(now.columns) and then.obs_shape == now.obs_shape
    if is_comparable and _input_names(then) != _input_names(now):
        _log.warning(
            "The observations of %s have other names or categories, and are matched by position.",
            source,
        )


def _input_names(spec: Spec) -> list[Any]:
    if spec.columns:
        return [(column.name, column.labels) for column in spec.columns]
    return [(field.path, field.size) for field in spec.fields]
