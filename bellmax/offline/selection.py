"""Training a few offline agents, and choosing among them from the logs alone."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax import api, presets
from bellmax.errors import UserError
from bellmax.offline.evaluation import OpeOptions, ope, page
from bellmax.presets.resolve import base_config
from bellmax.runs.progress import Progress
from bellmax.settings import flatten, override
from bellmax.settings.tree import walk
from bellmax.storage import files
from bellmax.storage.folder import SELECTION, RunFolder

AGENTS = "cql,bcq,iql"
FOLDS = 5
_FORMAT_VERSION = 1
_CLONE = "bc"
_ALPHA = "agent.regularizer.alpha"
_STRENGTHS = {"mild": 0.2, "strict": 5}  # Times the preset's penalty.


def select(
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    agents: str | Sequence[str] = AGENTS,
    folds: int | None = FOLDS,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains several agents on logs, and picks the one that `ope` finds best.

    Each agent is trained at its preset, and one with a penalty also at a fifth of it and at five
    times it. A clone of the logs is always among them, and is picked if none is shown to be better
    than the logs. The same call again continues where it stopped.

    Args:
      data: the data set.
      out: a folder for the runs, `selection.json` and the page `index.html`.
      agents: names, in a list or with commas.
      folds: as in `ope`. None judges on the held-out episodes alone, in a fifth of the time.
      settings: flags of `train` by dotted name, for every agent that has them.
      progress: whether to name each run on standard error.

    Returns:
      What `ope` returns for all of them, with the name that was `picked`, its `run` folder, the
      `advice` in words, and the `page`.

    Raises:
      UserError: for bad input, before anything is trained.
    """
    folder, bar = Path(out).expanduser(), Progress(shown=progress)
    override(OpeOptions(), {"folds": folds})
    plan = _plan(
        data, agents.split(",") if isinstance(agents, str) else agents, settings or {}, folder
    )
    _claim(folder, out)
    for number, (name, given) in enumerate(plan.items(), 1):
        bar.say(f"Training {name}, {number} of {len(plan)}")
        api.train(out=folder / name, settings=given, progress=False)
    runs = {name: folder / name for name in plan}
    result = ope(runs, data=data, folds=folds, progress=progress)
    better = [one["name"] for one in result["candidates"] if one["verdict"] == "better"]
    picked = better[0] if better else _CLONE
    advice = f"Use {picked}, the best of those that beat the logs."
    if not better:
        advice = f"Nothing is shown to beat the logs, so use {_CLONE}, which copies them."
    result |= {"picked": picked, "run": str(runs[picked]), "advice": advice}
    result["page"] = str(folder / "index.html")
    page.write(folder / "index.html", result, str(data), advice=advice)
    files.replace_json(folder / SELECTION, {"format_version": _FORMAT_VERSION} | result)
    return result


def _plan(
    data: str | os.PathLike[str], agents: Sequence[str], settings: Mapping[str, Any], folder: Path
) -> dict[str, dict[str, Any]]:
    """The settings of each run, by the name of its folder."""
    if "agent" in settings:
        raise UserError("select trains several agents. Name them with --agents=cql,iql.")
    plan: dict[str, dict[str, Any]] = {}
    for agent in dict.fromkeys([*map(str.strip, agents), _CLONE]):
        given = {"agent": agent, "data": data}
        own = {entry.name for entry in walk(base_config(given), settings)}
        given |= {k: v for k, v in settings.items() if k in own or not k.startswith("agent.")}
        plan[name := agent.replace(":", "-")] = given
        alpha = flatten(presets.configure(given)).get(_ALPHA)
        if not alpha or _ALPHA in given:
            continue
        for strength, factor in _STRENGTHS.items():
            begun = RunFolder(folder / f"{name}-{strength}").read_config()
            value = begun["settings"][_ALPHA] if begun else float(f"{factor * alpha:.3g}")
            plan[f"{name}-{strength}"] = given | {_ALPHA: value}
    if unused := {k: v for k, v in settings.items() if not any(k in run for run in plan.values())}:
        presets.configure(next(iter(plan.values())) | unused)  # Says what is wrong with them.
    return plan


def _claim(folder: Path, out: str | os.PathLike[str]) -> None:
    if not str(out).strip():
        raise UserError("--out is empty. Name a folder.")
    if (folder / SELECTION).is_file():
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} already holds something else. Use another --out.")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files.replace_json(folder / SELECTION, {"format_version": _FORMAT_VERSION})
