"""`bellmax list`."""

import inspect
import json
from collections.abc import Sequence

from bellmax.agents import Agent
from bellmax.launch.flags import CommandLine
from bellmax.launch.train import JSON
from bellmax.presets import PRESETS


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define([JSON])
    line.refuse_the_rest()
    if line.wants_help:
        line.print_help("Usage: bellmax list [--json]\n\nShows the agents and presets.")
        return
    agents = {
        name: (inspect.getdoc(cls) or "").partition("\n")[0] for name, cls in Agent.choices.items()
    }
    if line.take("json"):
        presets = {name: preset._asdict() for name, preset in PRESETS.items()}
        print(json.dumps({"agents": agents, "presets": presets}))
        return
    print("Agents (--agent)")
    for name, summary in agents.items():
        print(f"  {name:<26}{summary}")
    print("\nPresets (--preset; the agent and the environment choose one if you do not)")
    for name, preset in PRESETS.items():
        unit = "updates" if "updates" in preset.settings else "steps"
        print(f"  {name:<26}{preset.settings[unit]:>11,} {unit:<9}{preset.source}")
