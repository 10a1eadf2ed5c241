"""The commands `bellmax data import` and `bellmax data inspect`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax.datasets import Dataset
from bellmax.errors import RunError, UserError, some, suggest
from bellmax.figures import plotting
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON, option, parameters
from bellmax.offline.importing import ImportOptions, import_data
from bellmax.offline.importing.inspecting import inspect_data, plot_data
from bellmax.offline.importing.rows import reasons
from bellmax.settings.tree import walk
from bellmax.storage import files

_SHOWN_COLUMNS = 20
_IMPORT = """
Usage: bellmax data import SOURCE --out=FOLDER [--obs=COLUMNS --action=COLUMN --reward=COLUMN]

Makes a data set from a table (CSV, TSV, XLSX, JSON Lines, Parquet, or a folder of such parts),
an NPZ file with D4RL's names, a local Minari data set, a folder of DQN Replay shards, or a
run's replay buffer. The column flags are for tables.
"""
_INSPECT = """
Usage: bellmax data inspect FOLDER [--json] [--plot=FILE]

Checks a data set, and shows its counts, returns, action coverage and warnings.
"""


def main(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    commands = {"import": _import, "inspect": _inspect}
    if name in commands:
        commands[name](rest)
    elif name in ("--help", "-h"):
        print("\n".join(usage.strip().splitlines()[0] for usage in (_IMPORT, _INSPECT)))
        print("\nAdd --help to either for its flags.")
    else:
        raise UserError(f"There is no command 'data {name}'. {suggest(name, commands)}")


def _import(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments, _IMPORT, parameters(import_data, "out"), [JSON])
    line.define(walk(ImportOptions()))
    options = line.read("what to import")
    print_dataset(line, import_data(line.positional[0], **options, **line.given))


def print_dataset(line: CommandLine, dataset: Dataset) -> None:
    """Prints what a new data set holds."""
    origin, episodes = dataset.origin, len(dataset.episodes)
    if line.wants_json:
        counts = {"transitions": len(dataset), "episodes": episodes}
        identity = {"out": str(dataset.path), "fingerprint": dataset.fingerprint}
        print(json.dumps(identity | counts | origin))
        return
    if "rows_read" in origin:
        why = reasons(origin["dropped"])
        print(
            f"{origin['rows_read']:,} rows read = {origin['rows_used']:,} used + "
            f"{origin['rows_dropped']:,} dropped{f' ({why})' if why else ''}"
        )
    if returns := origin.get("mean_return"):
        print("Mean return: {imported:.6g} imported, {source:.6g} in the source".format(**returns))
    print(
        f"{dataset.path}: {len(dataset):,} transitions in {episodes:,} episodes, "
        f"with {dataset.spec.num_actions:,} actions"
    )


def _inspect(arguments: Sequence[str]) -> None:
    own = option("plot", None, "A PNG file for the plot. By default it is FOLDER/overview.png.")
    line = CommandLine(arguments, _INSPECT, [own, JSON])
    wanted, folder = line.read("the data set").get("plot"), line.positional[0]
    found = inspect_data(folder) | {"plot": None}
    plot = Path(wanted or Path(folder, "overview.png")).expanduser()
    if plot.suffix.lower() != ".png" or not plot.parent.is_dir():
        raise UserError(f"--plot must be a .png file in a folder that exists, not {plot}.")
    try:
        files.replace(plot, plotting.to_png(plot_data(folder)))
        found["plot"] = str(plot)
    except RunError:
        if wanted:  # Otherwise the data set may simply be read-only.
            raise
    line.print_result(found, lambda _: _print_inspection(folder, found))


def _print_inspection(folder: str, found: Mapping[str, Any]) -> None:
    print(f"{folder}: {found['transitions']:,} transitions in {found['episodes']:,} episodes")
    for name in ("return", "length"):
        mean, std, low, high = (found[f"{kind}_{name}"] for kind in ("mean", "std", "min", "max"))
        spread = f"standard deviation {std:.4g}, from {low:.4g} to {high:.4g}"
        print(f"  {name:<14}mean {mean:.4g}, {spread}")
    shares = sorted(zip(found["action_counts"], found["actions"], strict=True), key=lambda x: -x[0])
    actions = [f"{label}: {count / found['transitions']:.1%}" for count, label in shares]
    rows = {
        "observation": f"shape {tuple(found['observation_shape'])}",
        "actions": some(actions),
        "propensities": "given" if found["propensities"] else "none",
        "fingerprint": found["fingerprint"],
        "plot": found["plot"] or "none: the folder is read-only, so give --plot",
    }
    for name, text in rows.items():
        print(f"  {name:<14}{text}")
    for column in found["columns"][:_SHOWN_COLUMNS]:
        kind = f"{column['categories']:,} categories" if column["categories"] else "numbers"
        if "dates" in column:
            kind = "dates from {} to {}".format(*column["dates"])
        elif "min" in column:
            kind += " from {min:.6g} to {max:.6g}".format(**column)
        kind += f", {column['missing']:.1%} missing" if column["missing"] else ""
        print(f"  column {column['name']!r}: {kind}")
    if (more := len(found["columns"]) - _SHOWN_COLUMNS) > 0:
        print(f"  and {more:,} more columns, which --json lists")
    for warning in found["warnings"]:
        print(f"Warning: {warning}")
