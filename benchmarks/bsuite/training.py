"""Training on bsuite through `sweep`, for as long as a run's score can change."""

import collections
import math
from pathlib import Path

from bsuite import sweep

import bellmax
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned
from benchmarks.bsuite import scoring

# A Deep Sea run goes on to the next of these budgets unless its score is settled.
_STAGES = (1_000, 2_500, 5_000, 10_000)


def train(agent, seeds, *, out, **options):
    """Gives the settled `Outcome` of each id in `seeds`. `options` are those of `sweep`."""
    outcomes, left = {}, list(seeds)
    for stage in _STAGES:
        by_budget = collections.defaultdict(list)
        for name in left:
            limit, is_sea = scoring.episode_limit(name), name.startswith("deep_sea")
            if is_sea:
                limit = max(min(limit, stage), _budget_so_far(out, agent, name, seeds[name]))
            by_budget[limit, is_sea, seeds[name]].append(name)
        for (episodes, is_sea, seed), names in by_budget.items():
            for run in bellmax.sweep(
                [agent],
                [f"bsuite/{name}" for name in names],
                seeds=[seed],
                out=out,
                episodes=episodes,
                eval_episodes=0,
                log_steps=_sea_log_steps(seeds) if is_sea else 5_000,
                checkpoint_steps=10_000_000,
                metrics="benchmarks.bsuite.scoring:measure",
                **options,
            ):
                if run["status"] != "finished":
                    raise SystemExit(f"{run['path']} failed: {run['error']}")
                name = run["env"].removeprefix("bsuite/")
                outcomes[name] = scoring.Outcome.of(name, bellmax.Run(run["path"]).metrics)
        left = [name for name in left if not scoring.is_settled(outcomes[name])]
    return outcomes


def _budget_so_far(out, agent, name, seed):
    """The episodes that an earlier call gave a run, or 0. A budget cannot shrink."""
    saved = RunFolder(Path(out, Planned.of(agent, f"bsuite/{name}", seed).folder)).read_config()
    return saved["settings"]["episodes"] if saved else 0


def _sea_log_steps(ids):
    """An episode has as many steps as the sea's size, so a record falls on every tenth one."""
    sizes = [sweep.SETTINGS[name]["size"] for name in ids if name.startswith("deep_sea")]
    return 10 * math.gcd(*sizes)
