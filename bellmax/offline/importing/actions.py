"""Reading each row's decision: the logged, allowed and proposed actions, and what followed."""

import contextlib
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from bellmax.errors import UserError, some
from bellmax.offline.importing.cells import Cells, flags_of
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.rows import Report, require_memory
from bellmax.spaces.columns import plain_name, plain_text
from bellmax.spaces.limits import MOST_LOGGED_ACTIONS

_log = logging.getLogger("bellmax")

NO_ACTION = "none"  # The label of an empty cell, under --missing_action=keep.
_JOINT = "+"  # Joins the parts of an action that has several columns.
_SEPARATORS = "|;,\n"  # The first of these that occurs separates the labels in a mask's cells.
_ADVICE = "Actions must be discrete: group them, or check the column."


def read(
    columns: Callable[[str], list[Cells]], options: ImportOptions, report: Report
) -> tuple[dict[str, Any], list[Any]]:
    """Returns the fields of `Rows` that describe each decision, and the sorted action labels.

    `columns` returns the columns that a flag of the import names, or none if it was not given.
    """
    reward, logged = columns("reward")[0].numbers(), columns("action")
    keeps_empty = options.missing_action == "keep"
    # A row with neither an action nor a reward only shows a state.
    has_reward = ~np.isnan(reward) | (options.missing_reward == "zero")
    action, labels = _read_labels(logged, has_reward & keeps_empty)
    if not labels:
        raise UserError(f"Column {logged[0].name!r} is empty. Check --action.")
    report.check_labels(",".join(cells.name for cells in logged), labels)
    fields = {"action": action, "reward": reward}
    for flag in ("terminated", "truncated"):
        fields[flag] = ends[0].flags() if (ends := columns(flag)) else np.zeros(len(action), bool)
    if given := columns("propensity"):
        fields["propensity"] = given[0].probabilities()
    if given := columns("mask"):
        fields["mask"] = _read_logged_masks(given, action, labels)
    if given := columns("proposed"):
        codes, own = _read_labels(given, keeps_empty)
        indices = np.array([*_find_actions(own, labels), -1], np.int32)
        if indices.max() < 0:
            raise UserError(
                f"Column {given[0].name!r} holds none of the logged actions "
                f"({some([repr(label) for label in labels], 5)}). Spell its labels as theirs."
            )
        proposed = fields["proposed"] = indices[codes]
        if count := ((action >= 0) & (proposed < 0)).sum():
            unknown = some([repr(own[index]) for index in np.flatnonzero(indices[:-1] < 0)], 5)
            examples = f" ({unknown})" if unknown else ""
            report.warnings.append(
                f"In {count:,} row(s), --proposed is empty or an action that the logs never "
                f"took{examples}. The logs cannot tell what it is worth there."
            )
        if "mask" in fields and (forbidden := _is_forbidden(proposed, fields["mask"])).any():
            report.warnings.append(
                f"In {forbidden.sum():,} row(s), such as row {given[0].row(forbidden.argmax())}, "
                "--proposed is an action that --mask does not allow."
            )
    return fields, labels


def spec_entries(labels: Sequence[Any], mask: np.ndarray | None) -> dict[str, Any]:
    """Returns the fields of a `Spec` that describe these actions."""
    named = () if list(labels) == list(range(len(labels))) else tuple(labels)
    return {"action_sizes": (len(labels),), "action_labels": named, "masked": mask is not None}


def _read_labels(columns: Sequence[Cells], keep_empty: ArrayLike) -> tuple[np.ndarray, list[Any]]:
    """Returns each row's index among the sorted labels, and the labels.

    An empty cell gives -1, or the action "none" in the rows that `keep_empty` flags.
    """
    parts = [cells.labels(MOST_LOGGED_ACTIONS, _ADVICE) for cells in columns]
    for cells, (codes, found) in zip(columns, parts, strict=True):
        if sum(isinstance(label, float) for label in found) > max(20, len(codes) // 10):
            raise UserError(f"Column {cells.name!r} holds continuous numbers. {_ADVICE}")
    codes, found = parts[0] if len(parts) == 1 else _combine(columns, parts)
    if None in found and (kept := (codes == found.index(None)) & keep_empty).any():
        codes, found = np.where(kept, len(found), codes), [*found, NO_ACTION]
    labels = sorted(set(found) - {None}, key=lambda label: (isinstance(label, str), label))
    indices = {label: index for index, label in enumerate(labels)}
    return np.array([indices.get(label, -1) for label in found], np.int32)[codes], labels


def _combine(columns: Sequence[Cells], parts: list[tuple]) -> tuple[np.ndarray, list]:
    """Makes a label of each combination of labels that occurs, such as `email+10`."""
    names = some([repr(cells.name) for cells in columns])
    codes = np.zeros(len(parts[0][0]), np.int64)
    for part, labels in parts:
        codes = np.unique(codes * len(labels) + part, return_inverse=True)[1]
    examples = np.unique(codes, return_index=True)[1]
    if len(examples) > MOST_LOGGED_ACTIONS:
        raise UserError(
            f"Columns {names} have more than {MOST_LOGGED_ACTIONS:,} combinations. {_ADVICE}"
        )
    found = []
    for row in examples:
        words = ["" if own[part[row]] is None else str(own[part[row]]) for part, own in parts]
        found.append(_JOINT.join(words) if any(words) else None)
    if len(set(found)) < len(found):
        raise UserError(
            f"Two different actions of {names} read alike when joined by {_JOINT!r}. Rename the "
            "labels that hold one."
        )
    return codes, found


def _find_actions(wanted: Sequence[Any], labels: Sequence[Any]) -> list[int]:
    """Returns each wanted label's index or -1, ignoring case, quotes and number spelling."""
    exact = {key: index for index, label in enumerate(labels) for key in (label, plain_text(label))}
    folded: dict[str, int] = {}
    for index, name in enumerate(map(plain_name, labels)):
        folded[name] = -1 if name in folded else index
    found = []
    for text in map(plain_text, wanted):
        keys: list[Any] = [text, bare := text.strip("\"' ")]
        with contextlib.suppress(ValueError):
            keys.append(float(bare))
        found.append(next((exact[k] for k in keys if k in exact), folded.get(plain_name(bare), -1)))
    return found


def _read_logged_masks(columns: Sequence[Cells], action: np.ndarray, labels: list) -> np.ndarray:
    """Reads the masks as `read_allowed` does, and refuses one that forbids its row's action."""
    mask = read_allowed(columns, labels)
    if (forbidden := _is_forbidden(action, mask)).any():
        row = forbidden.argmax()
        allowed = [repr(labels[index]) for index in np.flatnonzero(mask[row])]
        raise UserError(
            f"Row {columns[0].row(row)} took {labels[action[row]]!r}, but --mask allows "
            f"{some(allowed, 5) or 'nothing'} there. {forbidden.sum():,} row(s) are like this. "
            "A mask must list every allowed action, including the one that was taken."
        )
    mask[~mask.any(axis=1)] = True  # A row without an action need not have a mask.
    return mask


def _is_forbidden(action: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return (action >= 0) & ~mask[np.arange(len(action)), action]


def read_allowed(columns: Sequence[Cells], labels: Sequence[Any]) -> np.ndarray:
    """Reads the actions that each row allows, [N, A], from a column of lists or from flags."""
    size = 3 * len(columns[0].rows) * len(labels)
    require_memory(size, f"Masking {len(labels):,} actions", "Use fewer rows or actions")
    owners = _actions_of_flags([cells.name for cells in columns], labels)
    if len(columns) == 1 and not (owners[0] >= 0 and columns[0].holds_flags()):
        return _from_lists(columns[0], labels)
    return _from_flags(columns, owners, labels)


def _from_lists(cells: Cells, labels: Sequence[Any]) -> np.ndarray:
    codes, texts = cells.codes()
    texts = pc.replace_substring_regex(texts, r"(?s)^(?:\[(.*)\]|\{(.*)\})$", r"\1\2")
    # A label may itself hold a separator, so a cell that is exactly a label is not split.
    known = pa.array([plain_text(label) for label in labels], texts.type)
    is_label = flags_of(pc.is_in(texts, known))
    lists = texts.filter(~is_label)
    separator = next((s for s in _SEPARATORS if pc.any(pc.match_substring(lists, s)).as_py()), " ")
    items = pc.split_pattern(pc.if_else(is_label, None, texts), separator)
    words = pc.utf8_trim_whitespace(pc.list_flatten(items)).dictionary_encode()
    distinct = words.dictionary.to_pylist()
    indices = np.array(_find_actions(distinct, labels), int)
    if unknown := [repr(w) for w, at in zip(distinct, indices, strict=True) if w and at < 0]:
        _log.warning(
            f"Column {cells.name!r} lists {some(unknown, 5)}, which the logs never took. "
            "Only actions that were taken can be chosen."
        )
    allowed = np.zeros((len(texts), len(labels) + 1), bool)  # The last is for unknown labels.
    allowed[np.asarray(pc.list_parent_indices(items)), indices[np.asarray(words.indices)]] = True
    allowed[is_label, np.asarray(pc.index_in(texts.filter(is_label), known))] = True
    return allowed[:, :-1][codes]


def _from_flags(columns: Sequence[Cells], owners: list[int], labels: Sequence[Any]) -> np.ndarray:
    allowed = np.ones((len(columns[0].rows), len(labels)), bool)
    unmatched = [repr(cells.name) for cells, at in zip(columns, owners, strict=True) if at < 0]
    free = [repr(label) for index, label in enumerate(labels) if index not in owners]
    if unmatched and free:
        raise UserError(
            f"The mask's column {unmatched[0]} names no action, and the action {free[0]} has no "
            "column. Put each action's label in its column's name, as in can_call."
        )
    for owner in set(owners) - {-1}:
        own = [cells for cells, at in zip(columns, owners, strict=True) if at == owner]
        if len(own) > 1:
            names = some([repr(cells.name) for cells in own])
            raise UserError(f"The mask's columns {names} name one action. Give --mask only one.")
        allowed[:, owner] = own[0].flags()
    if unmatched:
        _log.warning(f"The logs never took the actions of {some(unmatched, 5)}. They are ignored.")
    if free:
        _log.warning(f"The mask has no column for {some(free, 5)}, so they are always allowed.")
    return allowed


def _actions_of_flags(names: Sequence[str], labels: Sequence[Any]) -> list[int]:
    """Returns each flag column's action, or -1. `can_call` and `Call allowed` both mean `call`.

    Once the words that all the names share are removed, each name must be a label. A lone name
    only has to start or end with a label.
    """
    known = [_words(label) for label in labels]
    split = [_words(name) for name in names]
    width = max(map(len, split))
    best = [-1] * len(names)
    for before, after in sorted(np.ndindex(width, width), key=sum):
        cores = [words[before : max(before, len(words) - after)] for words in split]
        frames = {(words[:before], words[len(words) - after :]) for words in split}
        found = [known.index(core) if core and known.count(core) == 1 else -1 for core in cores]
        is_inside = len(names) == 1 and before and after
        if len(frames) == 1 and not is_inside and found.count(-1) < best.count(-1):
            best = found
    return best


def _words(text: Any) -> tuple[str, ...]:
    """Splits a name into words, the same way for `canCall`, `can call` and `can_call`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain_text(text))
    return tuple(re.findall(r"(?:(?<![^\W_])-)?\d+|[^\W\d_]+", spaced.casefold()))
