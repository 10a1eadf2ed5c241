"""An export's `policy.py`: the modules that preprocess and act, joined into one file."""

import ast
import inspect

from bellmax.errors import UserError
from bellmax.exporting import runtime
from bellmax.policies import base, batches, frames, memory, prediction, reminders
from bellmax.spaces import (
    acting,
    action_masks,
    actions,
    columns,
    fields,
    notices,
    observations,
    spec,
)

NAME = "policy.py"

# Each may import from Bellmax only `UserError`, and names from those before it.
_TASK = (notices, fields, columns, observations, actions, action_masks, spec)
_MODULES = (*_TASK, acting, frames, batches, memory, reminders, prediction, base, runtime)
EXAMPLE = """\
    from policy import Policy

    policy = Policy()
    policy.reset()  # When an episode starts, if the policy has a memory.
    action = policy.act(observation)
    found = policy.predict(observations)  # To go on with a memory, add memory=found.memory."""
_PREFACE = f'''"""A policy exported by Bellmax (Apache-2.0). It needs jax and flatbuffers alone.

{EXAMPLE}
"""
'''


def assemble() -> bytes:
    """The file's content."""
    imports, bodies = set(), [inspect.getsource(UserError).strip()]
    for module in _MODULES:
        text = inspect.getsource(module)
        nodes = [x for x in ast.parse(text).body if isinstance(x, ast.Import | ast.ImportFrom)]
        statements = map(ast.unparse, nodes)
        imports |= {line for line in statements if not line.startswith("from bellmax")}
        bodies.append("\n".join(text.splitlines()[nodes[-1].end_lineno :]).strip())
    head = _PREFACE + "\n" + "\n".join(sorted(imports))
    return ("\n\n\n".join([head, *bodies]) + "\n").encode()
