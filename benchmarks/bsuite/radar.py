"""bsuite's radar plot, with its published baselines."""

import numpy as np

from bellmax.figures import plotting
from benchmarks.bsuite.scoring import EXPERIMENTS, tags

_TAGS = ("basic", "noise", "scale", "exploration", "credit_assignment", "memory", "generalization")
# On the full sweeps, in the order of `EXPERIMENTS`. Read to 0.01 from the bar plot of bsuite's own
# report (google-deepmind/bsuite, reports/standalone, 2019).
_HUNDREDTHS = {
    "DQN": "88 91 94 79  60 46 82 71  59 59 89 45   0   0  0  48 48 25   4  0",
    "Bootstrapped DQN": "98 98 96 69  74 66 93 68  84 70 41 53  28 100 86  39 26 21   4  0",
    "A2C-RNN": "94 86 93 67  73 37 41 38  67 20 94 24   0   0  5  35 17 38  65 35",
}
PUBLISHED = {
    agent: dict(zip(EXPERIMENTS, np.array(row.split(), float) / 100, strict=True))
    for agent, row in _HUNDREDTHS.items()
}


def by_tag(scores):
    """The mean over the experiments that have each tag."""
    return [np.mean([scores[name] for name in scores if tag in tags(name)]) for tag in _TAGS]


def draw(measured):
    """A figure of each method's scores by experiment, beside the published ones."""
    figure = plotting.new_figure(7.5, 4.6)
    box = (0.13, 0.15, 0.42, 0.72)  # An automatic layout cuts off the labels.
    figure.set_layout_engine("none")
    axes = figure.add_axes(box, projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    angles = np.linspace(0, 2 * np.pi, len(_TAGS) + 1)
    for name, scores in (measured | PUBLISHED).items():
        values = by_tag(scores)
        label = f"{name}{', published' * (name in PUBLISHED)}: {np.mean([*scores.values()]):.2f}"
        style = {"linestyle": "--", "linewidth": 1} if name in PUBLISHED else {"linewidth": 2.5}
        axes.plot(angles, [*values, values[0]], label=label, **style)
    axes.set_xticks(angles[:-1], [tag.replace("_", "\n") for tag in _TAGS])
    axes.set(ylim=(0, 1), yticks=[0.25, 0.5, 0.75, 1])
    axes.tick_params(axis="x", pad=18)
    axes.tick_params(axis="y", labelsize=7)
    axes.grid(alpha=0.3)
    figure.legend(loc="lower right", frameon=False, title="Mean of the experiments")
    return figure
