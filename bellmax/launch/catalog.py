"""Usage: bellmax list [AGENT] [--all] [--json]

Shows the agents and the kinds of preset, or the presets of one agent.
"""

import inspect
import json
import textwrap
from collections.abc import Sequence

from bellmax.agents import Agent
from bellmax.errors import UserError, suggest
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import JSON, option
from bellmax.presets import PRESETS


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments, __doc__, [option("all", False, "Show every preset.", bool), JSON])
    options = line.read()
    agents = {
        name: (inspect.getdoc(cls) or "").partition("\n")[0] for name, cls in Agent.choices.items()
    }
    for name in line.positional:
        if name not in agents:
            raise UserError(f"There is no agent {name!r}. {suggest(name, agents)}")
        agents = {name: agents[name]}
    presets = {name: preset for name, preset in PRESETS.items() if preset.agent in agents}
    if line.wants_json:
        plain = {name: preset._asdict() for name, preset in presets.items()}
        print(json.dumps({"agents": agents, "presets": plain}))
        return
    print("Agents (--agent)")
    for name, summary in agents.items():
        print(f"  {name:<15}{summary}")
    heading = "Presets (--preset=AGENT/KIND; the default suits the environment)"
    if options.get("all") or line.positional:
        print(heading)
        for name, preset in presets.items():
            unit = "updates" if "updates" in preset.settings else "steps"
            print(f"  {name:<26}{preset.settings[unit]:>11,} {unit:<9}{preset.source}")
        return
    print(f"{heading}. For details: bellmax list AGENT")
    kinds = sorted({name.partition("/")[2] for name in presets})
    print(textwrap.fill(", ".join(kinds), 100, initial_indent="  ", subsequent_indent="  "))
