"""References to a user's functions and classes by name, and the importing of their modules."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from bellmax.errors import UserError, describe, describe_in_place, suggest
from bellmax.settings import dependencies


@dataclasses.dataclass(frozen=True)
class Ref:
    """A reference to a Python object by the name `module:name`, imported only when needed.

    It is the type of a setting that holds a user's function or class. A run saves only the name,
    and two references are equal if their names are.

    Attributes:
      name: `module:name`. For an environment, it may also be a Gymnasium id.
      target: the object itself, if the reference was made from one, and otherwise None.
    """

    name: str
    target: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def to(cls, target: Any) -> "Ref":
        """Makes a reference to an object that is already at hand.

        Args:
          target: a function or a class. Any other object is named after its class.

        Returns:
          A reference that keeps the object, so that `get` works even if it cannot be imported.
        """
        named = target if hasattr(target, "__qualname__") else type(target)
        return cls(f"{named.__module__}:{named.__qualname__}", target)

    def get(self) -> Any:
        """Returns the object, and imports its module if needed.

        Its module must be installed, or be in the working folder.

        Returns:
          `target` if there is one, and otherwise the object that `name` leads to.

        Raises:
          UserError: if the name is malformed, is that of a lambda or a local function, or cannot be
            imported.
        """
        if self.target is not None:
            return self.target
        module, _, path = self.name.partition(":")
        if not path:
            raise UserError(f"{self.name!r} is not of the form module:name.")
        if "<" in path:
            raise UserError(
                f"{self.name} has no importable name. Pass the object again from Python, or "
                "define it at the top level of a module."
            )
        found = import_module(module)
        for name in path.split("."):
            if not hasattr(found, name) and module == "__main__":
                raise UserError(
                    f"{path} was defined in a script or a notebook, which this process cannot "
                    "import. Use the run from there or, for new runs, move it into a module."
                )
            if not hasattr(found, name):
                hint = suggest(name, (n for n in dir(found) if not n.startswith("_")))
                raise UserError(f"Module {module} has no {path}. {hint}".strip())
            found = getattr(found, name)
        return found


class Call(Ref):
    """A `Ref` to a function or a class, whose name may end in arguments: `module:name(size=3)`."""

    @classmethod
    def to(cls, target: Any) -> Ref:
        """Works like `Ref.to`, but names a `functools.partial` after its function and keywords."""
        if not isinstance(target, functools.partial) or target.args:
            return super().to(target)
        written = [f"{key}={_literal(value)}" for key, value in target.keywords.items()]
        return cls(f"{Ref.to(target.func).name}({', '.join(written)})", target)

    def get(self) -> Any:
        """Returns a function that passes on its own arguments, followed by those in the name."""
        if self.target is not None or "<" in self.name:
            return super().get()
        name, bracket, rest = self.name.partition("(")
        function = Ref(name.strip()).get()
        try:
            call: Any = ast.parse(f"f{bracket}{rest}" if bracket else "f()", mode="eval").body
            values = [ast.literal_eval(node) for node in call.args]
            named = {node.arg: ast.literal_eval(node.value) for node in call.keywords}
        except (SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):
            raise UserError(
                f"The arguments in {self.name} must be plain values, as in name(size=3, mode='a')."
            ) from None
        return lambda *first: function(*first, *values, **named)


def _literal(value: Any) -> str:
    """Returns text that `ast.literal_eval` reads as `value`, or else a placeholder."""
    with contextlib.suppress(SyntaxError, ValueError):
        ast.literal_eval(repr(value))
        return repr(value)
    return f"<{type(value).__name__}>"


def import_module(name: str) -> Any:
    """Imports an installed module, or one in the working folder."""
    if name.endswith(".py") or "/" in name or os.sep in name:
        dotted = ".".join(Path(name).with_suffix("").parts[-2:])
        raise UserError(
            f"{name} is a file name. Give the module name, such as {dotted.strip('./')}, from the "
            "working folder."
        )
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if name not in sys.modules:
        importlib.invalidate_caches()  # A notebook may have written the file a moment ago.
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        dependencies.raise_if_broken(error)
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            cure = "It must be installed, or be in the working folder."
            raise UserError(f"Cannot import {name} ({describe(error)}). {cure}") from error
        raise UserError(
            f"Cannot import {name}: {describe_in_place(error, module=name)}. Correct that, or "
            "install what it needs."
        ) from error
