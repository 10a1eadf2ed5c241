"""The actions in a table: those that were logged, allowed and proposed."""

import contextlib
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.errors import UserError, some
from bellmax.hardware import memory
from bellmax.offline.importing.tables.cells import Cells, combinations, flags_of
from bellmax.spaces.columns import plain_name, plain_text

_log = logging.getLogger("bellmax")

MOST_ACTIONS = 10_000
NO_ACTION = "none"  # The label of an empty cell, under --missing_action=keep.
_JOINT = "+"  # Between the parts of an action that has several columns.
_SEPARATORS = "|;,\n"  # Of the labels in a mask's cell. The first that occurs counts.
_CURE = "Actions must be discrete: group them, or check the column."


def read_labels(
    columns: Sequence[Cells], *, keep_empty: np.ndarray | bool = False
) -> tuple[np.ndarray, list]:
    """Each row's index among the sorted labels, or -1 for none, and those labels.

    In the rows of `keep_empty`, an empty cell is the action "none".
    """
    parts = [_one_column(cells) for cells in columns]
    codes, labels = parts[0] if len(parts) == 1 else _joined(columns, parts)
    if (kept := (codes < 0) & keep_empty).any():
        ordered = sorted({*labels, NO_ACTION}, key=lambda label: (isinstance(label, str), label))
        places = {label: place for place, label in enumerate(ordered)}
        moved = np.array([places[label] for label in (*labels, NO_ACTION)], np.int32)
        return np.where(kept | (codes >= 0), moved[codes], -1), ordered
    return codes, labels


def describe_labels(labels: Sequence[Any]) -> dict[str, Any]:
    """What a Spec says of these actions."""
    named = () if list(labels) == list(range(len(labels))) else tuple(labels)
    return {"action_sizes": (len(labels),), "action_labels": named}


def _one_column(cells: Cells) -> tuple[np.ndarray, list]:
    codes, labels = cells.labels(MOST_ACTIONS, _CURE)
    if labels[-1:] == [None]:
        codes[codes == len(labels) - 1] = -1
        labels.pop()
    if sum(isinstance(label, float) for label in labels) > max(20, len(codes) // 10):
        raise UserError(f"Column {cells.name!r} holds continuous numbers. {_CURE}")
    return codes, labels


def _joined(columns: Sequence[Cells], parts: list[tuple[np.ndarray, list]]) -> tuple[Any, list]:
    """Each combination that occurs is an action, such as `email+10`."""
    names = some([repr(cells.name) for cells in columns])
    codes = combinations([part_codes for part_codes, _ in parts])
    examples = np.unique(codes, return_index=True)[1]
    if len(examples) > MOST_ACTIONS:
        raise UserError(f"Columns {names} have more than {MOST_ACTIONS:,} combinations. {_CURE}")
    found = []
    for row in examples:
        words = ["" if part[row] < 0 else str(labels[part[row]]) for part, labels in parts]
        found.append(_JOINT.join(words) if any(words) else "")
    if len(set(found)) < len(found):
        raise UserError(
            f"Two different actions of {names} read alike when joined by {_JOINT!r}. Rename the "
            "labels that hold one."
        )
    labels = sorted(filter(None, found))
    places = {label: place for place, label in enumerate(labels)}
    return np.array([places.get(label, -1) for label in found], np.int32)[codes], labels


class _Finder:
    """Finds an action by its label, whatever the case or the spelling of a number."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._places = {label: place for place, label in enumerate(labels)}
        self._texts = {plain_text(label): place for place, label in enumerate(labels)}
        self._folded: dict[str, int] = {}
        for place, name in enumerate(map(plain_name, labels)):
            self._folded[name] = -1 if name in self._folded else place

    def __call__(self, label: Any) -> int:
        """The action's index, or -1 if there is no such action."""
        text = plain_text(label)
        for spelling in (text, text.strip("\"' ")):
            if spelling in self._texts:
                return self._texts[spelling]
        text = text.strip("\"' ")
        with contextlib.suppress(ValueError):
            if float(text) in self._places:
                return self._places[float(text)]
        return self._folded.get(plain_name(text), -1)


def read_proposed(
    columns: Sequence[Cells], labels: Sequence[Any], *, keep_empty: bool
) -> tuple[np.ndarray, list[Any]]:
    """Each row's index among `labels`, or -1, and the proposed labels that are not among them."""
    codes, own = read_labels(columns, keep_empty=keep_empty)
    find = _Finder(labels)
    places = np.array([*map(find, own), -1], np.int32)
    if not own or places.max() < 0:
        raise UserError(
            f"Column {columns[0].name!r} holds none of the logged actions "
            f"({some([repr(label) for label in labels], 5)}). Spell its labels as theirs."
        )
    return places[codes], [label for label, place in zip(own, places, strict=False) if place < 0]


def read_allowed(columns: Sequence[Cells], labels: Sequence[Any]) -> np.ndarray:
    """The actions that each row allows, [N, A], from a column of lists or from flag columns."""
    if (size := 3 * len(columns[0].rows) * len(labels)) > memory.available_bytes():
        raise UserError(
            f"Masks of {len(labels):,} actions need {size / 1e9:,.1f} GB of memory. Use fewer rows "
            "or actions, or a larger machine."
        )
    owners = _owners([cells.name for cells in columns], labels)
    if len(columns) == 1 and not (owners[0] >= 0 and columns[0].holds_flags()):
        return _from_lists(columns[0], labels)
    return _from_flags(columns, owners, labels)


def _from_lists(cells: Cells, labels: Sequence[Any]) -> np.ndarray:
    codes, texts = cells.codes()
    find = _Finder(labels)
    texts = pc.replace_substring_regex(texts, r"(?s)^(?:\[(.*)\]|\{(.*)\})$", r"\1\2")
    # A label may itself hold a separator, and then its cell must not choose that one.
    spelt = pa.array([plain_text(label) for label in labels], texts.type)
    is_label = flags_of(pc.is_in(texts, spelt))
    lists = texts.filter(~is_label)
    separator = next((s for s in _SEPARATORS if pc.any(pc.match_substring(lists, s)).as_py()), " ")
    items = pc.split_pattern(pc.if_else(is_label, None, texts), separator)
    words = pc.utf8_trim_whitespace(pc.list_flatten(items)).dictionary_encode()
    distinct = words.dictionary.to_pylist()
    places = np.array([find(word) for word in distinct], int)
    if unknown := [repr(w) for w, at in zip(distinct, places, strict=True) if w and at < 0]:
        _log.warning(
            f"Column {cells.name!r} lists {some(unknown, 5)}, which the logs never took. "
            "Only actions that were taken can be chosen."
        )
    allowed = np.zeros((len(texts), len(labels) + 1), bool)  # The last is for unknown labels.
    allowed[np.asarray(pc.list_parent_indices(items)), places[np.asarray(words.indices)]] = True
    allowed[is_label, np.asarray(pc.index_in(texts.filter(is_label), spelt))] = True
    return allowed[:, :-1][codes]


def _from_flags(columns: Sequence[Cells], owners: list[int], labels: Sequence[Any]) -> np.ndarray:
    allowed = np.ones((len(columns[0].rows), len(labels)), bool)
    pairs = list(zip(columns, owners, strict=True))
    strays = [repr(cells.name) for cells, owner in pairs if owner < 0]
    free = [repr(label) for place, label in enumerate(labels) if place not in owners]
    if strays and free:
        raise UserError(
            f"The mask's column {strays[0]} names no action, and the action {free[0]} has no "
            "column. Put each action's label in its column's name, as in can_call."
        )
    for cells, owner in pairs:
        if owner < 0:
            continue
        if owners.count(owner) > 1:
            names = some([repr(other.name) for other, same in pairs if same == owner])
            raise UserError(f"The mask's columns {names} name one action. Give --mask only one.")
        allowed[:, owner] = cells.flags()
    if strays:
        _log.warning(f"The logs never took the actions of {some(strays, 5)}, so these are ignored.")
    if free:
        _log.warning(f"The mask has no column for {some(free, 5)}: always allowed.")
    return allowed


def _owners(names: Sequence[str], labels: Sequence[Any]) -> list[int]:
    """The action of each flag column, or -1. `can_call` and `Call allowed` are those of `call`.

    Without the words that all the names share, a name must be a label. A lone name only has to
    start or end with one.
    """
    spelt = [_words(label) for label in labels]
    split = [_words(name) for name in names]
    width = max(map(len, split))
    best = [-1] * len(names)
    for before, after in sorted(np.ndindex(width, width), key=sum):
        cores = [words[before : max(before, len(words) - after)] for words in split]
        frames = {(words[:before], words[len(words) - after :]) for words in split}
        found = [spelt.index(core) if core and spelt.count(core) == 1 else -1 for core in cores]
        is_inside = len(names) == 1 and before and after
        if len(frames) == 1 and not is_inside and found.count(-1) < best.count(-1):
            best = found
    return best


def _words(text: Any) -> tuple[str, ...]:
    """`canCall`, `can call` and `can_call` have the same words, and `a1` has two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain_text(text))
    return tuple(re.findall(r"(?:(?<![^\W_])-)?\d+|[^\W\d_]+", spaced.casefold()))
