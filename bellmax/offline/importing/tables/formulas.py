"""Arithmetic on a table's columns, such as `revenue - cost` or `1/3`. No text is ever executed."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.columns import plain_name

_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}


class Formula(NamedTuple):
    """An arithmetic expression, with the position in the header of each of its variables."""

    text: str
    tree: ast.expr
    variables: dict[str, int]

    def evaluate(self, columns: Mapping[int, np.ndarray]) -> Any:
        """Computes the expression from the numbers of the columns, given by their positions."""

        def value(node: Any) -> Any:
            match node:
                case ast.Name(id=name):
                    return columns[self.variables[name]]
                case ast.Constant(value=int() | float() as number):
                    return np.float64(str(number))
                case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](value(node.operand))
                case ast.BinOp(op=op) if type(op) in _OPERATORS:
                    return _OPERATORS[type(op)](value(node.left), value(node.right))
            raise _not_arithmetic(self.text)

        with np.errstate(all="ignore"):
            return value(self.tree)


def parse(text: str, names: Sequence[str], find: Callable[[str], int]) -> Formula:
    """Parses an expression. The longest column name that fits wins, and backticks quote a name.

    Args:
      text: the expression.
      names: the header, as `plain_name` gives it.
      find: gives the position of a column, and raises if there is none of that name.
    """
    plain, variables = plain_name(text), {}

    def variable(match: re.Match[str]) -> str:
        index = find(match[0].strip("`"))
        variables[f"C{index}"] = index  # The text is in lower case, so this name is not in it.
        return f" C{index} "

    present = {name for name in names if name in plain and re.search(r"[^\d.]", name)}
    quoted = map(re.escape, sorted(present, key=len, reverse=True))
    pattern = "|".join(["`[^`]+`", *(rf"(?<![\w.]){name}(?![\w.])" for name in quoted)])
    source = re.sub(pattern, variable, plain).replace("\u2212", "-").strip()
    if unknown := re.search(r"(?<![\w.])(?!C\d)[^\W\d][\w.]*(?![\w.(])", source):
        find(unknown[0] if variables else text)
    try:
        formula = Formula(text, ast.parse(source, mode="eval").body, variables)
        formula.evaluate(dict.fromkeys(variables.values(), np.ones(1)))
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        raise _not_arithmetic(text) from None
    return formula


def _not_arithmetic(text: str) -> UserError:
    return UserError(
        f"{text[:60]!r} is neither a column nor arithmetic on columns. Use column names, numbers, "
        "brackets and + - * / **."
    )
