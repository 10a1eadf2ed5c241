"""`bellmax export`."""

from collections.abc import Sequence

from bellmax.exporting import export
from bellmax.launch.flags import CommandLine, option

_USAGE = """
    Usage: bellmax export RUN --out=FOLDER

    Writes a run's policy with its preprocessing and labels. It needs jax, numpy and flatbuffers.
"""


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([option("out", None, "A new folder for the policy.")])
    if line.read(_USAGE, subject="the run to export"):
        out = export(line.positional[0], out=line.take_out())
        print(f"{out}: with this folder on Python's path, use")
        print("  from policy import Policy\n  action = Policy().act(observation)")
        print("  actions = Policy().predict(observations).actions")
