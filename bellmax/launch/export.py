"""`bellmax export`."""

from collections.abc import Sequence

from bellmax import api
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.exporting import export, onnx_format, source
from bellmax.launch.evaluate import CHECKPOINT
from bellmax.launch.flags import CommandLine, option
from bellmax.runs.reading import Trained
from bellmax.settings.tree import walk

_OUT = option("out", None, "A new folder for the policy.")
_FORMAT = option("format", "jax", "jax for a policy.py that needs jax, or onnx for a model.onnx.")

_USAGE = """
    Usage: bellmax export RUN --out=FOLDER [--format=onnx] [--agent.risk=NAME ...]

    Writes a run's policy with its preprocessing and labels, to run without Bellmax.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([_OUT, _FORMAT, CHECKPOINT])
    config = _config(next(iter(line.positional), None), {})
    line.define_tree(lambda chosen: (e for e in walk(config, chosen) if _is_risk(e.name)))
    if not hasattr(config.agent, "risk") and any(map(_is_risk, line.undefined())):
        raise UserError(
            f"The {config.agent.choice_name} agent has no return distribution, so it takes no "
            "risk. Remove --agent.risk."
        )
    if not line.read(_USAGE, subject="the run to export"):
        return
    run, out = line.positional[0], line.take_out()
    options = {name: line.take(name) for name in ("format", "checkpoint")}
    if line.given:
        options["risk"] = vars(_config(run, line.given).agent)["risk"]
    folder = export(run, out=out, **options)
    if options["format"] == "onnx":
        print(f"{folder / onnx_format.MODEL} agrees with the policy in ONNX Runtime.")
        print(f"{folder / onnx_format.MANIFEST} describes its inputs and outputs.")
    else:
        print(f"{folder}: with this folder on Python's path, use")
        print(source.EXAMPLE)


def _is_risk(name: str) -> bool:
    return name.split(".")[:2] == ["agent", "risk"]


def _config(run: str | None, changes: dict[str, str]) -> Config:
    """Without a run, the help shows the flags of a distributional agent."""
    if run is None:
        return api.configure(agent="iqn", env="CartPole-v1")
    return Trained.open(run).config(changes)
