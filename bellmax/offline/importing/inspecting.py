"""Summarising and plotting a data set, with warnings about what may mislead training."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bellmax.datasets import Dataset, Episodes
from bellmax.errors import some
from bellmax.figures import plotting

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEW_EPISODES = 100
_FEW_STEPS = 30
_MANY_ASSUMED = 0.2
_SAMPLED_STEPS = 20_000
_SHOWN_ACTIONS = 20


def inspect_data(data: str | os.PathLike[str]) -> dict[str, Any]:
    """Checks a data set's files against their checksums, and describes what it holds.

    Args:
      data: the data set's folder.

    Returns:
      A dict that JSON can hold. It has the counts (`transitions`, `episodes`,
        `terminated_episodes`); the `mean_`, `std_`, `min_` and `max_` of an episode's `return` and
        `length`; `observation_shape` and a table's `columns`; the `actions` and their
        `action_counts`; whether there are `propensities`; the `fingerprint` and the `origin`; and
        `warnings` on what may mislead training or `ope`.

    Raises:
      UserError: if the folder holds no data set, or a damaged one.
    """
    dataset = Dataset(data)
    dataset.verify()
    spec, episodes = dataset.spec, dataset.episodes
    statistics = {
        f"{kind}_{name}": reduce(values).item()
        for name, values in _episode_totals(episodes).items()
        for kind, reduce in (("mean", np.mean), ("std", np.std), ("min", np.min), ("max", np.max))
    }
    counts, rewarded = _count(episodes)
    labels = [np.asarray(spec.action(index)).tolist() for index in range(spec.num_actions)]
    found = {
        "transitions": len(dataset),
        "episodes": len(episodes),
        "terminated_episodes": int(episodes.index["terminated"].sum()),
        **statistics,
        "observation_shape": list(spec.obs_shape),
        "columns": _columns(episodes),
        "actions": labels,
        "action_counts": counts.tolist(),
        "propensities": "propensity" in episodes.arrays,
        "fingerprint": dataset.fingerprint,
        "origin": dataset.origin,
    }
    return found | {"warnings": list(_warnings(found, episodes, rewarded))}


def plot_data(data: str | os.PathLike[str]) -> "Figure":
    """Draws how a data set's returns, episode lengths and actions are distributed.

    Args:
      data: the data set's folder.

    Returns:
      A Matplotlib figure of three panels. A notebook shows it; elsewhere, call its `savefig`.

    Raises:
      UserError: if the folder holds no data set.
    """
    from matplotlib.ticker import EngFormatter, MaxNLocator

    dataset, figure = Dataset(data), plotting.new_figure(10, 3.4)
    panels, episodes = figure.subplots(1, 3), dataset.episodes
    for axes, (name, values) in zip(panels, _episode_totals(episodes).items(), strict=False):
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) <= 8:
            bars = axes.bar([f"{x:.4g}" for x in distinct], counts, color=plotting.BLUE)
            axes.bar_label(bars, fmt="{:,.0f}")
        else:
            axes.hist(values, 30, color=plotting.BLUE)
        axes.set(xlabel=f"episode {name}", ylabel="episodes")
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    counts, _ = _count(episodes)
    order, axes = np.argsort(-counts, kind="stable"), panels[2]
    if len(counts) <= _SHOWN_ACTIONS:
        axes.barh(range(len(counts)), counts[order], color=plotting.RED)
        labels = [str(dataset.spec.action(int(index)))[:20] for index in order]
        axes.set_yticks(range(len(counts)), labels, parse_math=False)
        axes.set(xlabel="steps", ylabel="action")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.invert_yaxis()
    else:
        axes.stairs(counts[order], fill=True, color=plotting.RED)
        axes.set(xlabel="actions, the commonest first", ylabel="steps")
    for axes in panels:
        plotting.tidy(axes)
    title = f"{dataset.path.name}: {len(dataset):,} steps in {len(episodes):,} episodes"
    figure.suptitle(title, parse_math=False)
    return figure


def _episode_totals(episodes: Episodes) -> dict[str, np.ndarray]:
    """Returns the return and length of each episode, without those that follow a gap."""
    opens = episodes.index["opens"]
    whole = episodes.where(opens) if opens.any() and not opens.all() else episodes
    return {"return": whole.returns(), "length": whole.index["length"]}


def _count(episodes: Episodes) -> tuple[np.ndarray, int]:
    """Counts the steps with each action, and the steps with a reward."""
    counts, rewarded = np.zeros(episodes.spec.num_actions, int), 0
    for steps in episodes.locate_all():
        counts += np.bincount(episodes.arrays["action"][steps.row], minlength=len(counts))
        rewarded += int(np.count_nonzero(episodes.arrays["reward"][steps.row]))
    return counts, rewarded


def _columns(episodes: Episodes) -> list[dict[str, Any]]:
    """Describes each of a table's columns: its missing share, and its categories or its range."""
    found: list[dict[str, Any]] = []
    for index, column in enumerate(episodes.spec.columns):
        values, labels = episodes.arrays["obs"][:, index], column.labels
        missing = values == labels.index(None) if None in labels else np.isnan(values)
        entry: dict[str, Any] = {"name": column.name, "missing": float(missing.mean())}
        entry["categories"] = len(labels)
        found.append(entry)
        if not labels and not missing.all():
            entry |= {"min": float(np.nanmin(values)), "max": float(np.nanmax(values))}
            if column.date_format:
                entry["dates"] = [column.show(entry[end]) for end in ("min", "max")]
    return found


def _warnings(found: dict[str, Any], episodes: Episodes, rewarded: int) -> Iterator[str]:
    yield from found["origin"].get("warnings", [])
    count, counts = found["episodes"], np.array(found["action_counts"])
    if count < _FEW_EPISODES:
        yield f"With {count} episode(s), few can be held out, and `ope` cannot tell much."
    if cut := count - found["terminated_episodes"]:
        yield f"{cut:,} of {count:,} episodes are cut off, so their returns are partial."
    share = np.sum(episodes.arrays.get("assumed", 0)) / found["transitions"]
    if share > _MANY_ASSUMED:
        yield (
            f"The next state of {share:.0%} of the steps is unknown, and is taken to be unchanged. "
            "That hides what their actions do to later states: import with --next_obs if you can."
        )
    if found["std_return"] == 0:
        yield "Every episode has the same return, so nothing shows what would do better."
    elif rewarded < min(10 * len(counts) + 100, found["transitions"] / 20):
        yield f"Only {rewarded:,} step(s) have a reward, so differences between actions are noisy."
    if len(counts) == 1:
        yield "There is only one action, so there is nothing to choose."
    elif rare := [str(found["actions"][index]) for index in np.flatnonzero(counts < _FEW_STEPS)]:
        yield f"{len(rare)} action(s) were taken under {_FEW_STEPS} times: {some(rare)}."
    rows = episodes.locate(episodes.sample(_SAMPLED_STEPS)).row
    if not found["propensities"]:
        yield "There are no propensities, so `ope` has to estimate them."
    elif (episodes.arrays["propensity"][rows] > 0.999).all():
        yield "The logging policy never explored, so other actions cannot be evaluated."
    columns, many = found["columns"], max(20, found["transitions"] / 5)
    constant = [c for c in columns if c["categories"] == 1 or c.get("min", 0) == c.get("max")]
    traits = {
        "are missing in over a fifth of the steps": [c for c in columns if c["missing"] > 0.2],
        "look like ids": [c for c in columns if c["categories"] > many],
        "never change": constant,
    }
    for trait, matches in traits.items():
        if matches:
            yield f"{len(matches)} column(s) {trait}: {some([c['name'] for c in matches])}."
