"""Assembles an export's `policy.py` from `runtime.py` and the Bellmax modules that it imports.

Those modules may import only the standard library, NumPy, JAX, `UserError` and each other's names.
"""

import ast
import importlib
import inspect

from bellmax.errors import UserError

NAME = "policy.py"
EXAMPLE = """\
    from policy import Policy

    policy = Policy()
    policy.reset()  # Before each episode.
    action = policy.act(observation)
    found = policy.predict(observations, memory=None)  # In later steps, memory=found.memory."""
_PREFACE = f'''"""A policy exported by Bellmax (Apache-2.0). It needs only jax and flatbuffers.

{EXAMPLE}
"""
'''


def assemble() -> bytes:
    """Returns the content of the file."""
    imports, bodies = set(), {UserError.__module__: inspect.getsource(UserError).strip()}

    def add(module: str) -> None:
        """Adds a module's code, after the code of the modules that it imports."""
        text = inspect.getsource(importlib.import_module(module))
        nodes = [x for x in ast.parse(text).body if isinstance(x, ast.Import | ast.ImportFrom)]
        for statement in map(ast.unparse, nodes):
            if not statement.startswith("from bellmax"):
                imports.add(statement)
            elif (imported := statement.split()[1]) not in bodies:
                add(imported)
        bodies[module] = "\n".join(text.splitlines()[nodes[-1].end_lineno :]).strip()

    add("bellmax.exporting.runtime")
    head = _PREFACE + "\n" + "\n".join(sorted(imports))
    return ("\n\n\n".join([head, *bodies.values()]) + "\n").encode()
