"""Importing arrays under D4RL's names, from a dict or an NPZ file."""

import dataclasses
import re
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
from bellmax.errors import UserError, some
from bellmax.offline.importing import actions, episodes
from bellmax.offline.importing.cells import Cells
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report, Rows, explaining, require_memory
from bellmax.spaces.limits import MOST_CATEGORIES
from bellmax.spaces.spec import Spec

# The accepted names of each array, with D4RL's first.
_NAMES = {
    "obs": ("observations", "obs"),
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": ("terminals", "terminations", "terminated", "terminateds", "terminal"),
    "truncated": (
        "timeouts",
        "truncations",
        "truncated",
        "truncateds",
        "timeout",
        "TimeLimit.truncated",
        "infos/TimeLimit.truncated",
    ),
    "ended": ("dones", "done", "episode_terminals"),  # True at either kind of end.
    "next_obs": ("next_observations", "next_obs"),
    "propensity": ("propensities",),
    "log_propensity": ("infos/action_log_probs", "action_log_probs"),
    "action_masks": ("action_masks",),
}
_END_ROLES = {"terminated", "truncated", "ended"}
# The names under which other libraries mark episodes, by rules that differ among them.
_OTHER_END_NAME = re.compile(
    r"(is_|not_|next_|episode_)?(done|terminal|terminated|truncated|first|last|start|end)s?"
    r"|step_types?|(episode|eps)_ids?"
)


def write(source: Mapping[str, Any] | Path, folder: Path, options: ImportOptions) -> None:
    """Writes a data set from arrays that have one entry for each step."""
    arrays = _pick(_load_npz(source) if isinstance(source, Path) else source)
    count = len(arrays["action"])
    report, numbers = Report("arrays", count), np.arange(count)

    def columns(role: str) -> list[Cells]:
        if (values := arrays.get(role)) is None:
            return []
        name = _NAMES[role][0]
        if values.size != count:
            advice = "Give each step's action as one index." if role == "action" else "Flatten it."
            raise UserError(f"{name} has shape {values.shape}, not one value a step. {advice}")
        flat = values.ravel().tolist() if values.dtype.kind in "OU" else values.ravel()
        return [Cells(name, pa.chunked_array([pa.array(flat)]), numbers)]

    if logarithms := columns("log_propensity"):
        arrays.setdefault("propensity", np.exp(logarithms[0].numbers()))
    fields, labels = actions.read(columns, options, report)
    if "action_masks" in arrays:
        mask, action = arrays["action_masks"].astype(bool), columns("action")[0].numbers()
        if mask.ndim != 2 or not np.isin(action, np.arange(mask.shape[1])).all():
            raise UserError("action_masks must be [steps, actions], and actions indices into it.")
        fields |= {"action": action.astype(np.int32), "mask": mask}
        columns("action")[0].refuse(~mask[numbers, fields["action"]], "is masked.")
        labels = list(range(mask.shape[1]))
    if "ended" in arrays:
        ended = columns("ended")[0].flags()
        if "terminated" not in arrays:
            fields["terminated"] = ended & ~fields["truncated"]
        fields["truncated"] = fields["truncated"] | (ended & ~fields["terminated"])
    if not arrays.keys() & _END_ROLES:
        fields["terminated"] = np.ones(count, bool)
        report.notes.append("There are no terminals or timeouts, so each row is an episode.")
    observed = {role: arrays[role] for role in ("obs", "next_obs") if role in arrays}
    spec = _observation_spec(list(observed.values()), options.pictures)
    spec = dataclasses.replace(spec, **actions.spec_entries(labels, fields.get("mask")))
    fields |= {role: x.reshape(count, *spec.obs_shape) for role, x in observed.items()}
    first = np.append(True, (fields["terminated"] | fields["truncated"])[:-1])
    rows = Rows(first=first, numbers=numbers, **fields)
    episodes.write(rows, spec, report, folder, options, has_timeouts=True)


def _load_npz(path: Path) -> dict[str, Any]:
    """Loads the known arrays. The others are only named."""
    advice = "Save plain arrays, not pickled objects, with numpy.savez."
    errors = (OSError, ValueError, zipfile.BadZipFile, zlib.error)
    with explaining(f"{path} cannot be read", advice, *errors):
        with zipfile.ZipFile(path) as archive:
            size = sum(item.file_size for item in archive.infolist())
        require_memory(2 * size, f"Unpacking {path}", "Split the file")
        known = set().union(*_NAMES.values())
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] if name in known else None for name in arrays}


def _pick(source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the known arrays by their roles, and checks that they have one length."""
    arrays = {}
    for role, names in _NAMES.items():
        if name := next((name for name in names if name in source), None):
            with explaining(f"The rows of {name} differ in shape", "Make them alike.", ValueError):
                arrays[role] = np.atleast_1d(source[name])
        elif role in ("obs", "action", "reward"):
            raise UserError(
                f"There is no array {names[0]!r} among {some(list(map(str, source)), 10)}. Use the "
                "names observations, actions, rewards, terminals and timeouts."
            )
    doubtful = [name for name in map(str, source) if _OTHER_END_NAME.fullmatch(name)]
    if doubtful and not arrays.keys() & _END_ROLES:
        raise UserError(
            f"Bellmax cannot tell where episodes end from {some(doubtful, 4)}. Give terminals and "
            "timeouts, which are true in the row of an episode's last action."
        )
    count = len(arrays["action"])
    for role, array in arrays.items():
        if len(array) != count or not count:
            name = _NAMES[role][0]
            raise UserError(f"{name} has {len(array):,} rows for {count:,} actions. Give one each.")
    return arrays


def _observation_spec(both: list[np.ndarray], pictures: ImageChoice) -> Spec:
    """Infers a spec from the observations and, if there are any, the next observations."""
    obs = both[0]
    if any(x.dtype.kind not in "biuf" or x.shape != obs.shape for x in both):
        raise UserError("Observations must be numbers, and next_observations of the same shape.")
    if not obs.size:
        raise UserError("The observations are empty. If there is nothing to observe, give zeros.")
    low, high = (f([f(x, axis=None) for x in both]) for f in (np.fmin.reduce, np.fmax.reduce))
    if not max(-float(low), float(high)) <= np.finfo(np.float32).max:
        raise UserError("The observations hold infinity, or nothing but NaN. Correct them.")
    gaps = obs.dtype.kind == "f" and any(np.isnan(x.min()) for x in both)
    space: spaces.Space = spaces.Box(-np.inf, np.inf, obs.shape[1:])
    if pictures == "auto":  # The values stand in for the bounds of a space.
        pictures = not gaps and bool(low >= 0) and is_image(obs.shape[1:], low, high, obs.dtype)
    elif pictures and gaps:
        raise UserError("Images cannot hold NaN. Correct the observations, or remove --pictures.")
    if obs.ndim == 1 and obs.dtype.kind in "iu" and low >= 0 and high < MOST_CATEGORIES:
        space = spaces.Discrete(int(high) + 1)
    elif obs.ndim > 2 and low >= 0 and high <= 255 and not gaps:
        kind = np.float32 if obs.dtype.kind == "f" else np.uint8
        space = spaces.Box(0, 1 if high <= 1 else 255, obs.shape[1:], kind)
    spec = spec_of(space, spaces.Discrete(1), pictures=pictures)
    return dataclasses.replace(spec, fields=(dataclasses.replace(spec.fields[0], gaps=gaps),))
