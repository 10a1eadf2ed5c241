"""Arrays under D4RL's names, from a dict or an NPZ file."""

import dataclasses
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from bellmax.envs.images import ImageChoice, is_image
from bellmax.envs.spaces import spec_of
from bellmax.errors import UserError, describe
from bellmax.hardware import memory
from bellmax.offline.importing.tables import actions, rows, table
from bellmax.offline.importing.tables.cells import Cells
from bellmax.offline.importing.tables.options import RowOptions
from bellmax.offline.importing.tables.report import Report
from bellmax.spaces.spec import Spec

# Each array's usual name first.
_NAMES = (
    ("observations", "obs"),
    ("actions",),
    ("rewards",),
    ("terminals", "terminations", "terminated", "dones"),
    ("timeouts", "truncations", "truncated"),
    ("next_observations", "next_obs"),
    ("propensities",),
    ("infos/action_log_probs", "action_log_probs"),
    ("action_masks",),
)


def write_npz(path: Path, folder: Path, **options: Any) -> None:
    """`options` are those of `write`."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(item.file_size for item in archive.infolist())
        if 2 * size > memory.available_bytes():
            raise UserError(
                f"{path} unpacks to {size / 1e9:,.1f} GB, too much for the memory here."
            )
        with np.load(path, allow_pickle=False) as arrays:
            found = _pick(arrays)
    except UserError:
        raise
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else describe(error)
        raise UserError(
            f"{path} cannot be read ({cause}). Save plain arrays with numpy.savez."
        ) from error
    write(found, folder, **options)


def write(
    source: Mapping[str, Any],
    folder: Path,
    *,
    rules: RowOptions,
    pictures: ImageChoice = "auto",
    share: float = 1.0,
) -> None:
    """Fills `folder` from arrays with one entry for each step."""
    arrays = _pick(source)
    count = len(arrays["actions"])

    def cells(name: str) -> Cells:
        values = arrays[name]
        if values.size != count:
            cure = "Give each step's action as one index." if name == "actions" else "Flatten it."
            raise UserError(f"{name} has shape {values.shape}, not one value a step. {cure}")
        return Cells(
            name,
            pa.chunked_array(
                [pa.array(values.ravel().tolist() if values.dtype.kind in "OU" else values.ravel())]
            ),
            np.arange(count),
        )

    report = Report("arrays", count)
    reward = cells("rewards").numbers()
    kept = rows.kept_without_action(reward, rules)
    action, labels = actions.read_labels([cells("actions")], keep_empty=kept)
    described = actions.describe_labels(labels)
    spec = dataclasses.replace(_observation_spec(arrays, pictures), **described)
    values = {"action": action, "reward": reward}
    if "infos/action_log_probs" in arrays:
        arrays.setdefault("propensities", np.exp(cells("infos/action_log_probs").numbers()))
    if "propensities" in arrays:
        values["propensity"] = table.read_propensities(cells("propensities"))
    if "action_masks" in arrays:
        values["mask"], index = arrays["action_masks"].astype(bool), cells("actions").numbers()
        width = values["mask"].shape[-1]
        if values["mask"].ndim != 2 or not np.isin(index, np.arange(width)).all():
            raise UserError("action_masks must be [steps, actions], and actions indices into it.")
        values["action"] = index.astype(np.int32)
        cells("actions").refuse(~values["mask"][np.arange(count), values["action"]], "is masked.")
        spec = dataclasses.replace(spec, action_sizes=(width,), action_labels=(), masked=True)
    terminated, truncated = (
        cells(name).flags() if name in arrays else np.zeros(count, bool)
        for name in ("terminals", "timeouts")
    )
    if not arrays.keys() & {"terminals", "timeouts"}:
        terminated = ~terminated
        report.notes.append("There are no terminals or timeouts, so each row is an episode.")
    values["obs"] = arrays["observations"].reshape(count, *spec.obs_shape)
    if (next_obs := arrays.get("next_observations")) is not None:
        next_obs = next_obs.reshape(values["obs"].shape)
    first = np.append(True, (terminated | truncated)[:-1])
    found = rows.Rows(
        values=values,
        numbers=np.arange(count),
        first=first,
        terminated=terminated,
        truncated=truncated,
        next_obs=next_obs,
    )
    rows.write(found, spec, report, folder, rules=rules, share=share)


def _pick(source: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {}
    for names in _NAMES:
        if name := next((name for name in names if name in source), None):
            try:
                arrays[names[0]] = np.atleast_1d(source[name])
            except ValueError as error:
                if "pickle" in str(error):
                    raise
                raise UserError(f"The rows of {name} differ in shape. Make them alike.") from error
    if absent := [names[0] for names in _NAMES[:3] if names[0] not in arrays]:
        raise UserError(
            f"There is no array {absent[0]!r} among {', '.join(map(str, list(source)[:10]))}. Use "
            "the names observations, actions, rewards, terminals and timeouts."
        )
    count = len(arrays["actions"])
    for name, array in arrays.items():
        if len(array) != count or not count:
            raise UserError(
                f"{name} has {len(array):,} rows and actions {count:,}. Give one a step."
            )
    return arrays


def _observation_spec(arrays: Mapping[str, np.ndarray], pictures: ImageChoice) -> Spec:
    both = [arrays[name] for name in ("observations", "next_observations") if name in arrays]
    obs = both[0]
    if any(x.dtype.kind not in "biuf" or x.shape != obs.shape for x in both):
        raise UserError("Observations must be numbers, and next_observations of the same shape.")
    low, high = (f([f(x, axis=None) for x in both]) for f in (np.fmin.reduce, np.fmax.reduce))
    if not max(-float(low), float(high)) <= np.finfo(np.float32).max:
        raise UserError("The observations hold infinity, or nothing but NaN. Correct them.")
    gaps = obs.dtype.kind == "f" and any(np.isnan(x.min()) for x in both)
    space: spaces.Space = spaces.Box(-np.inf, np.inf, obs.shape[1:])
    if pictures == "auto":  # The values stand in for the bounds of a space.
        pictures = not gaps and bool(low >= 0) and is_image(obs.shape[1:], low, high, obs.dtype)
    elif pictures and gaps:
        raise UserError(
            "ImageChoice cannot hold NaN. Correct the observations, or remove --pictures."
        )
    if obs.ndim == 1 and obs.dtype.kind in "iu" and low >= 0 and high < table.MOST_CATEGORIES:
        space = spaces.Discrete(int(high) + 1)
    elif obs.ndim > 2 and low >= 0 and high <= 255 and not gaps:
        kind = np.float32 if obs.dtype.kind == "f" else np.uint8
        space = spaces.Box(0, 1 if high <= 1 else 255, obs.shape[1:], kind)
    spec = spec_of(space, spaces.Discrete(1), pictures=pictures)
    return dataclasses.replace(spec, fields=(dataclasses.replace(spec.fields[0], gaps=gaps),))
