"""Importing arrays under D4RL's names, from a dict or an NPZ file."""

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
from bellmax.offline.importing import actions, episodes
from bellmax.offline.importing.cells import MAX_CATEGORIES, Cells
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report, Rows, require_memory
from bellmax.spaces.spec import Spec

# The accepted names of each array, with D4RL's first.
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


def write_npz(path: Path, folder: Path, options: ImportOptions) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(item.file_size for item in archive.infolist())
        require_memory(2 * size, f"Unpacking {path}", "Split the file")
        with np.load(path, allow_pickle=False) as arrays:
            found = _pick(arrays)
    except UserError:
        raise
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else describe(error)
        raise UserError(
            f"{path} cannot be read ({cause}). Save plain arrays with numpy.savez."
        ) from error
    write(found, folder, options)


def write(source: Mapping[str, Any], folder: Path, options: ImportOptions) -> None:
    """Writes a data set from arrays that have one entry for each step."""
    arrays = _pick(source)
    count = len(arrays["actions"])
    report, numbers = Report("arrays", count), np.arange(count)

    def cells(name: str) -> Cells:
        values = arrays[name]
        if values.size != count:
            advice = "Give each step's action as one index." if name == "actions" else "Flatten it."
            raise UserError(f"{name} has shape {values.shape}, not one value a step. {advice}")
        flat = values.ravel().tolist() if values.dtype.kind in "OU" else values.ravel()
        return Cells(name, pa.chunked_array([pa.array(flat)]), numbers)

    reward = cells("rewards").numbers()
    action, labels = actions.read_logged([cells("actions")], reward, options)
    if "infos/action_log_probs" in arrays:
        arrays.setdefault("propensities", np.exp(cells("infos/action_log_probs").numbers()))
    if (mask := arrays.get("action_masks")) is not None:
        mask, action = mask.astype(bool), cells("actions").numbers()
        if mask.ndim != 2 or not np.isin(action, np.arange(mask.shape[1])).all():
            raise UserError("action_masks must be [steps, actions], and actions indices into it.")
        action, labels = action.astype(np.int32), list(range(mask.shape[1]))
        cells("actions").refuse(~mask[numbers, action], "is masked.")
    spec = _observation_spec(arrays, options.pictures)
    spec = dataclasses.replace(spec, masked=mask is not None, **actions.spec_entries(labels))
    terminated, truncated = (
        cells(name).flags() if name in arrays else np.zeros(count, bool)
        for name in ("terminals", "timeouts")
    )
    if not arrays.keys() & {"terminals", "timeouts"}:
        terminated = ~terminated
        report.notes.append("There are no terminals or timeouts, so each row is an episode.")
    shape, next_obs = (count, *spec.obs_shape), arrays.get("next_observations")
    rows = Rows(
        obs=arrays["observations"].reshape(shape),
        next_obs=None if next_obs is None else next_obs.reshape(shape),
        action=action,
        reward=reward,
        propensity=cells("propensities").probabilities() if "propensities" in arrays else None,
        mask=mask,
        first=np.append(True, (terminated | truncated)[:-1]),
        terminated=terminated,
        truncated=truncated,
        numbers=numbers,
    )
    episodes.write(rows, spec, report, folder, options)


def _pick(source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the known arrays under D4RL's names, and checks that they have one length."""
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
            raise UserError(f"{name} has {len(array):,} rows for {count:,} actions. Give one each.")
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
        raise UserError("Images cannot hold NaN. Correct the observations, or remove --pictures.")
    if obs.ndim == 1 and obs.dtype.kind in "iu" and low >= 0 and high < MAX_CATEGORIES:
        space = spaces.Discrete(int(high) + 1)
    elif obs.ndim > 2 and low >= 0 and high <= 255 and not gaps:
        kind = np.float32 if obs.dtype.kind == "f" else np.uint8
        space = spaces.Box(0, 1 if high <= 1 else 255, obs.shape[1:], kind)
    spec = spec_of(space, spaces.Discrete(1), pictures=pictures)
    return dataclasses.replace(spec, fields=(dataclasses.replace(spec.fields[0], gaps=gaps),))
