"""Training a few offline agents, and choosing among them from the logs alone."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax import presets
from bellmax.errors import UserError
from bellmax.exporting import export
from bellmax.hardware import device
from bellmax.offline import training
from bellmax.offline.evaluation import OpeOptions, ope, page
from bellmax.presets.resolve import base_config, describe_given
from bellmax.runs.progress import Progress
from bellmax.runs.reading import Trained
from bellmax.settings import override
from bellmax.settings.tree import walk
from bellmax.storage import files
from bellmax.storage.folder import SELECTION, RunFolder

AGENTS = "cql,bcq,iql"
FOLDS = 5
_FORMAT_VERSION = 1
_CLONE = "bc"
SINGLE_ACTION = "single-action"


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

    Each agent is trained as `train` would, with its own validation. The best single action competes
    with them. Behaviour cloning (`bc`) is always trained too, and is picked if nothing is shown to
    be better than the logs. Repeating the call continues where it stopped.

    Args:
      data: the data set.
      out: a folder for the runs, `selection.json` and the page `index.html`.
      agents: the agents' names, in a list or separated by commas.
      folds: as in `ope`. None evaluates on the held-out episodes alone, which is quicker.
      settings: flags of `train` by dotted name. Each applies to every agent that has it.
      progress: whether to name each run on standard error.

    Returns:
      The results of `ope` for all the agents, with the name that was `picked`, its `run` folder,
      the `advice` in words, and the `page`. For the single action, `run` is an exported policy.

    Raises:
      UserError: for bad input, before anything is trained.
    """
    folder, bar = Path(out).expanduser(), Progress(shown=progress)
    override(OpeOptions(), {"folds": folds})
    plan = _plan(data, agents.split(",") if isinstance(agents, str) else agents, settings or {})
    _claim_folder(folder, out)
    for number, (name, given) in enumerate(plan.items(), 1):
        bar.say(f"Training {name}, {number} of {len(plan)}")
        config = presets.configure(given, folder / name)
        decided, quiet = describe_given(given, folder / name), Progress(shown=False)
        with device.using(None):
            training.train(config, {config.seed: RunFolder(folder / name)}, quiet, decided)
    runs = {name: folder / name for name in plan}
    is_by_time = (settings or {}).get("holdout_by") == "time"  # Folds would mix the times.
    result = ope(runs, data=data, folds=None if is_by_time else folds, progress=progress)
    picked, advice = _pick(result)
    if picked == SINGLE_ACTION:
        ranking = result["baselines"]["single_action"]["ranking"]
        runs[picked] = _export_single_action(runs[_CLONE], ranking, folder / picked)
    result |= {"picked": picked, "run": str(runs[picked]), "advice": advice}
    result["page"] = str(folder / "index.html")
    page.write(folder / "index.html", result, str(data), advice=advice)
    files.replace_json(folder / SELECTION, {"format_version": _FORMAT_VERSION} | result)
    return result


def _pick(result: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the name of the policy to use, and the advice in words."""
    single, model = (result["baselines"][name] for name in ("single_action", "simple_model"))
    best = result["candidates"][0]
    picked = _CLONE
    advice = f"Nothing is shown to beat the logs, so use {_CLONE}, which copies them."
    if agent_wins := best["verdict"] == "better":
        picked, advice = best["name"], f"Use {best['name']}, the best of those that beat the logs."
    if single["verdict"] == "better" and (not agent_wins or single["gain"] >= best["gain"]):
        picked = SINGLE_ACTION
        advice = f"Use one action, {single['name']}. It beats the logs, and no agent does better."
    leads = [one["gain_over_simple_model_interval"] for one in result["candidates"]]
    if not model["refused"] and all(
        one["refused"] or one["gain"] < model["gain"] for one in result["candidates"]
    ):
        is_shown = any(leads) and all(lead[1] < 0 for lead in leads if lead)
        advice += " A simple model for each action beats every agent"
        advice += "." if is_shown else ", though within the uncertainty."
    return picked, advice


def _export_single_action(clone: Path, ranking: Sequence[str], out: Path) -> Path:
    """Exports `bc` with a last layer that prefers the actions in this order in every state."""
    trained = Trained.open(clone)
    spec, layer = trained.spec, trained.weights["params"]["actions"]
    ranks = [ranking.index(str(spec.action(index))) for index in range(spec.num_actions)]
    layer["kernel"], layer["bias"] = np.zeros_like(layer["kernel"]), -np.array(ranks, np.float32)
    shutil.rmtree(out, ignore_errors=True)  # An earlier call may have found another order.
    export(trained.policy(trained.config()), out=out)
    return out


def _plan(
    data: str | os.PathLike[str], agents: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Returns each run's settings, by the name of its folder."""
    if "agent" in settings:
        raise UserError("select trains several agents. Name them with --agents=cql,iql.")
    plan: dict[str, dict[str, Any]] = {}
    for agent in dict.fromkeys([*map(str.strip, agents), _CLONE]):
        given: dict[str, Any] = {"agent": agent, "data": data}
        own = {entry.name for entry in walk(base_config(given), settings)}
        given |= {k: v for k, v in settings.items() if k in own or not k.startswith("agent.")}
        plan[agent.replace(":", "-")] = given
        presets.configure(given)  # Raises for bad settings before anything is trained.
    if unused := {k: v for k, v in settings.items() if not any(k in run for run in plan.values())}:
        presets.configure(next(iter(plan.values())) | unused)  # Raises, and names them.
    return plan


def _claim_folder(folder: Path, out: str | os.PathLike[str]) -> None:
    if not str(out).strip():
        raise UserError("--out is empty. Name a folder.")
    if (folder / SELECTION).is_file():
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} already holds something else. Use another --out.")
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files.replace_json(folder / SELECTION, {"format_version": _FORMAT_VERSION})
