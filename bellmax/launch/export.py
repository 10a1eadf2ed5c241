"""Usage: bellmax export RUN --out=FOLDER [--format=onnx] [--agent.risk=NAME ...]

Writes a run's policy, with its preprocessing and labels, in a form that runs without Bellmax.
"""

from collections.abc import Sequence

from bellmax.errors import UserError
from bellmax.exporting import export, onnx_format, source
from bellmax.launch.evaluate import CHECKPOINT, config_of
from bellmax.launch.flags import CommandLine, as_settings
from bellmax.launch.options import parameters
from bellmax.runs.reading import Run, stored_config
from bellmax.settings.tree import walk


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(
        arguments, __doc__, parameters(export, "out", "format", "stochastic"), [CHECKPOINT]
    )
    config = config_of(line.first)
    line.define_tree(lambda chosen: (e for e in walk(config, chosen) if _is_risk(e.name)))
    if "agent.risk" not in line.entries and any(map(_is_risk, as_settings(line.unknown))):
        raise UserError(
            f"The {config.agent.choice_name} agent has no return distribution, so it takes no "
            "risk. Remove --agent.risk."
        )
    options = line.read("the run to export")
    run = line.positional[0]
    if line.given:
        options["risk"] = vars(stored_config(run, line.given).agent)["risk"]
    folder = export(run, **options)
    if options.get("checkpoint") == "best":
        print(f"The best checkpoint is that of step {Run(run).summary['best']['steps']:,}.")
    if options.get("format") == "onnx":
        print(f"{folder / onnx_format.MODEL} agrees with the policy in ONNX Runtime.")
        print(f"{folder / onnx_format.MANIFEST} describes its inputs and outputs.")
    else:
        print(f"{folder}: with this folder on Python's path, use\n{source.EXAMPLE}")


def _is_risk(name: str) -> bool:
    return name.split(".")[:2] == ["agent", "risk"]
