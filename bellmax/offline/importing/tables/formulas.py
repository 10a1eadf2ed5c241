"""Arithmetic on a table's columns, such as `revenue - cost` or `1/3`. No text is ever executed."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.columns import plain_name

_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}


class Formula:
    """The arithmetic given to a flag. The longest matching name wins, and backticks quote a name.

    `names` are the header's plain names, and `find` is `Header.find`. The attribute `variables`
    maps each variable of the expression to its column's index.
    """

    def __init__(
        self, flag: str, text: str, names: Sequence[str], find: Callable[[str, str], int]
    ) -> None:
        self.text, plain = text, plain_name(text)
        self.variables: dict[str, int] = {}

        def variable(match: re.Match[str]) -> str:
            index = find(flag, match[0].strip("`"))
            self.variables[f"C{index}"] = index  # The text is in lower case, so this name is free.
            return f" C{index} "

        present = {name for name in names if name in plain and re.search(r"[^\d.]", name)}
        escaped = map(re.escape, sorted(present, key=len, reverse=True))
        pattern = "|".join(["`[^`]+`", *(rf"(?<![\w.]){name}(?![\w.])" for name in escaped)])
        source = re.sub(pattern, variable, plain).replace("\u2212", "-").strip()
        if unknown := re.search(r"(?<![\w.])(?!C\d)[^\W\d][\w.]*(?![\w.(])", source):
            find(flag, unknown[0] if self.variables else text)  # This raises, with a suggestion.
        try:
            self._tree = ast.parse(source, mode="eval").body
            self.evaluate(dict.fromkeys(self.variables.values(), np.ones(1)))
        except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
            raise UserError(
                f"{text[:60]!r} is neither a column nor arithmetic on columns. Use column names, "
                "numbers, brackets and + - * / **."
            ) from None

    def evaluate(self, columns: Mapping[int, np.ndarray]) -> np.ndarray:
        """Computes the expression from the columns' numbers, which are given by column index."""

        def value(node: ast.expr) -> np.ndarray:
            match node:
                case ast.Name(id=name):
                    return columns[self.variables[name]]
                case ast.Constant(value=int() | float() as number):
                    return np.array(float(str(number)))
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](value(node.operand))
                case ast.BinOp():
                    return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            raise SyntaxError

        with np.errstate(all="ignore"):
            return value(self._tree)
