"""Importing a Minari data set that is on this machine. Nothing is downloaded."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.datasets import Writer
from bellmax.envs.single import masks
from bellmax.envs.spaces import spec_of
from bellmax.errors import UserError, describe
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report


def find(name: str) -> Path:
    """Returns the folder of the local data set with this id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")
    if not name or not is_in(root / name):
        raise UserError(f"There is no file, folder or local Minari data set {name!r}.")
    return root / name


def is_in(folder: Path) -> bool:
    return any((path / "metadata.json").is_file() for path in (folder, folder / "data"))


def write(source: Path, folder: Path, options: ImportOptions) -> None:
    report = Report("Minari")
    data = source if (source / "metadata.json").is_file() else source / "data"
    try:
        from minari.dataset.minari_storage import MinariStorage

        # Without them, Minari would import and run whatever environment the file names.
        metadata = json.loads((data / "metadata.json").read_bytes())
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise UserError(f"{source} does not state its spaces. Save it with a newer Minari.")
        storage = MinariStorage.read(data)
        spec = spec_of(storage.observation_space, storage.action_space, pictures=options.pictures)
        infos = next(iter(storage.get_episodes([0]))).get("infos") or {}
        if (masked := masks.with_masks(spec)).mask_path or masks.in_info(infos) is not None:
            spec = masked
        writer = Writer(folder, spec, propensities=False, share=options.share)
        writer.require_room(storage.total_steps + storage.total_episodes)
        for episode in storage.get_episodes(range(storage.total_episodes)):
            _add(writer, episode)
            report.rows_read += len(episode["rewards"])
    except ImportError as error:
        raise UserError(
            f"Reading Minari data needs {error.name or 'more packages'}. Install Bellmax's minari "
            "extra: pip install 'minari[hdf5]'"
        ) from error
    except UserError:
        raise
    except (OSError, ValueError, LookupError, AssertionError, StopIteration) as error:
        raise UserError(f"{source} is not a valid Minari data set ({describe(error)}).") from error
    report.finish(writer)


def _add(writer: Writer, episode: dict[str, Any]) -> None:
    spec, reward = writer.spec, np.asarray(episode["rewards"], np.float32)
    obs = np.stack([spec.pack(_at(episode["observations"], t)) for t in range(len(reward) + 1)])
    if not (np.isfinite(obs).all() and np.isfinite(reward).all()):
        raise UserError(f"Episode {episode['id']} holds NaN or infinity. Leave it out.")
    given = episode["actions"]
    if parts := spec.action_parts:
        given = np.hstack([np.reshape(part.find(given), (-1, part.size)) for part in parts])
    digits = np.reshape(given, (len(reward), len(spec.action_sizes))) - spec.action_starts
    action = np.ravel_multi_index(tuple(digits.T.astype(int)), spec.action_sizes)
    steps = {"obs": obs, "action": action, "reward": reward}
    if spec.mask_path:
        steps["mask"] = spec.masks_in(obs)
    elif spec.masked:
        given = masks.in_info(episode["infos"])
        steps["mask"] = np.stack([spec.read_mask(_at(given, t)) for t in range(len(obs))])
    if len(reward):
        writer.add_episode(steps, terminated=bool(episode["terminations"][-1]), opens=True)


def _at(observations: Any, time: int) -> Any:
    return jax.tree.map(lambda x: x[time], observations, is_leaf=lambda x: isinstance(x, list))
