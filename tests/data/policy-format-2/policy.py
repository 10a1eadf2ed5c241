"""A policy exported by Bellmax (Apache-2.0). It needs jax and flatbuffers alone.

    from policy import Policy

    policy = Policy()
    policy.reset()  # When an episode starts, if the policy has a memory.
    action = policy.act(observation)
    found = policy.predict(observations)  # To go on with a memory, add memory=found.memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Callable, Sequence
from collections.abc import Mapping
from collections.abc import Mapping, Sequence
from collections.abc import Sequence
from functools import cached_property
from functools import cached_property, lru_cache
from numpy.typing import ArrayLike
from pathlib import Path
from typing import Any
from typing import Any, Literal
from typing import Any, NamedTuple
import abc
import contextlib
import dataclasses
import functools
import hashlib
import io
import jax
import jax.export
import json
import logging
import math
import numpy as np
import os
import unicodedata
import warnings


class UserError(ValueError):
    """Invalid input, such as an unknown setting, a missing file or an unsupported environment.

    The message says what is wrong and how to fix it. It names settings as flags: `--agent.gamma` is
    `settings={"agent.gamma": ...}` in Python.
    """


class Notices:
    """Warnings that are given once each.

    Attributes:
      given: the texts so far.
      is_muted: whether they are only collected.
    """

    def __init__(self) -> None:
        self.given: list[str] = []
        self.is_muted = False

    def warn(self, text: str) -> None:
        """Logs a warning, unless it has been given before."""
        if text not in self.given:
            self.given.append(text)
            if not self.is_muted:
                logging.getLogger("bellmax").warning(text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of an observation, or of a Tuple action.

    Attributes:
      path: the keys and indices that lead to it in a raw observation.
      kind: numbers, flags, indices that the network turns into one-hot vectors, or a picture.
      shape: its shape in a raw observation.
      starts: of categories, each element's lowest value.
      sizes: of categories, each element's number of values.
      dtype: the type that it is stored in.
      scale: of an image, the value of full brightness.
      channels_first: of an image, whether it is [C, H, W], or a stack of those, [T, C, H, W].
      gaps: of numbers, whether NaN marks a missing one, which the network is then told of.
    """

    path: tuple[str | int, ...] = ()
    kind: Literal["real", "binary", "category", "image"] = "real"
    shape: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    dtype: str = "float32"
    scale: float = 1.0
    channels_first: bool = False
    gaps: bool = False

    @property
    def size(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)

    def find(self, obs: Any) -> Any:
        """This field of a raw observation, as it is there."""
        for key in self.path:
            obs = obs[key]
        return obs

    def read(self, obs: Any) -> np.ndarray:
        """This field of a raw observation, flat, with categories counted from 0.

        Raises:
          ValueError: if it has another shape, or storing it would make it another value.
        """
        value = np.asarray(obs := self.find(obs))
        if value.shape != self.shape and not self._has_same_order(value.shape):
            raise ValueError(f"expected shape {self.shape}, got {value.shape}")
        value = value.ravel()
        if self.kind == "category":
            value = value - np.asarray(self.starts)
            for index, size in zip(value.tolist(), self.sizes, strict=True):
                if not 0 <= index < size:
                    raise ValueError(f"{obs} is outside the observation space")
                if index % 1:
                    raise ValueError(f"{obs} is a fraction, where the space holds whole numbers")
        elif self.kind == "image" and self.loses(value[None])[0]:
            raise ValueError(
                f"a picture holds whole numbers from 0 to {self.scale:g}, and this one has "
                f"{value.dtype} values from {value.min():g} to {value.max():g}"
            )
        return value.astype(self.dtype, copy=False)

    def _has_same_order(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of another shape is this field flattened, or with other axes of 1."""
        if self.kind == "image" or math.prod(shape) != self.size:
            return False
        own, other = ([n for n in axes if n != 1] for axes in (self.shape, shape))
        return own == other or len(own) == 1 or len(other) == 1

    def loses(self, rows: np.ndarray) -> np.ndarray:
        """Which of B pictures, [B, size], would turn into others when they are stored as bytes."""
        if self.dtype != "uint8" or rows.dtype == np.uint8 or rows.dtype.kind not in "iuf":
            return np.zeros(len(rows), bool)
        inside = ((rows >= 0) & (rows < 256)).all(axis=1)
        is_rescaled = (rows <= 1).all(axis=1) & (rows != np.trunc(rows)).any(axis=1)
        return ~inside | is_rescaled


TRUE_WORDS = ("true", "t", "yes", "y", "on", "wahr", "vrai", "ja", "oui")
FALSE_WORDS = ("false", "f", "no", "n", "off", "falsch", "faux", "nein", "non")
# These stand for a missing value among numbers. Among text they are labels like any other.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n", "-", ".", "?")
_SHOWN_LABELS = 5


def plain_text(text: Any) -> str:
    """Text without outer spaces, and with accents in their usual form."""
    return unicodedata.normalize("NFC", str(text).strip())


def plain_name(name: Any) -> str:
    """A column's name without regard to case and stray spaces."""
    return " ".join(plain_text(name).casefold().split())


def read_number(value: Any) -> float:
    """A raw value as a number, or NaN if it is missing. Words such as "yes" are 1 or 0."""
    word = plain_name(value)
    if word in MISSING_WORDS:
        return math.nan
    return float(word in TRUE_WORDS) if word in TRUE_WORDS + FALSE_WORDS else float(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Column:
    """One element of an observation.

    Attributes:
      name: its header, as `plain_name` gives it.
      labels: of a categorical column, the numbers or texts seen. None stands for an empty cell.
      filler: of numbers that were never missing in the data, what replaces a missing one.
      span: the lowest and the highest number that a policy learned from, if that is known.
    """

    name: str
    labels: tuple[Any, ...] = ()
    filler: float | None = None
    span: tuple[float, float] | None = dataclasses.field(default=None, compare=False, repr=False)

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {label: place for place, label in enumerate(self.labels)}

    def place(self, value: Any) -> int:
        """The index of a category, or -1 for one that was never seen."""
        spellings: list[Any] = [plain_text(value)]
        if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
            spellings = [None]
        with contextlib.suppress(ValueError, TypeError):
            spellings.append(int(str(value)))
        with contextlib.suppress(ValueError, TypeError):
            number = read_number(value)
            spellings.append(None if math.isnan(number) else number)
        return next((self._places[s] for s in spellings if s in self._places), -1)

    def is_far(self, numbers: Any) -> Any:
        """Which numbers lie beyond `span` by more than half its width."""
        low, high = self.span or (-math.inf, math.inf)
        margin = (high - low) / 2 + 1e-6 * max(abs(low), abs(high))
        return (numbers < low - margin) | (numbers > high + margin)

    def _report_far(self, where: str) -> None:
        assert self.span
        _report(
            f"{self.name} lies far outside the training data's {self.span[0]:.6g} to "
            f"{self.span[1]:.6g}{where}, so the action is a guess. Check its unit."
        )

    def encode(self, value: Any) -> float:
        """One raw value as the network takes it: a number, NaN, or a category's index.

        Warns of a category that was never seen, of a gap in a column that had none, and of a
        number far outside the training data.

        Raises:
          ValueError: if a number is needed, and this is none.
        """
        if self.labels:
            if (place := self.place(value)) < 0:
                _report(f"{self.name} = {value!r} was not in the data, so the column is ignored.")
            return place
        number = self._number(value)
        if math.isnan(number) and self.filler is not None:
            _report(f"{self.name} was never missing in the data, so its mean stands in.")
            return self.filler
        if self.is_far(number):
            self._report_far("")
        return number

    def encode_many(self, values: np.ndarray | list[Any]) -> np.ndarray:
        """`encode` for a whole column, with one warning of each kind at most.

        Args:
          values: an array of numbers, [B], or a list of any raw values.

        Returns:
          float32, [B].

        Raises:
          ValueError: naming the first row that is no number, or is infinite.
        """
        if self.labels:
            return self._encode_labels(values)
        with np.errstate(over="ignore"):
            numbers = self._numbers(values).astype(np.float32)
        if (infinite := np.isinf(numbers)).any():
            raise ValueError(f"Row {infinite.argmax()}: {self.name} is infinite or too large")
        if (far := self.is_far(numbers)).any():
            self._report_far(f" in {far.sum():,} row(s)")
        if self.filler is not None and (gaps := np.isnan(numbers)).any():
            _report(
                f"{self.name} was never missing in the data, so its mean stands in, in "
                f"{gaps.sum():,} row(s)."
            )
            numbers[gaps] = self.filler
        return numbers

    def _encode_labels(self, values: np.ndarray | list[Any]) -> np.ndarray:
        distinct, codes = _factorize(values)
        places = np.array([self.place(value) for value in distinct], np.float32)
        if unseen := [value for value, place in zip(distinct, places, strict=True) if place < 0]:
            shown = ", ".join(map(repr, unseen[:_SHOWN_LABELS]))
            if len(unseen) > _SHOWN_LABELS:
                shown += f" and {len(unseen) - _SHOWN_LABELS:,} more"
            _report(
                f"{self.name} = {shown} was not in the data, so the column is ignored in "
                f"{(places[codes] < 0).sum():,} row(s)."
            )
        return places[codes]

    def _numbers(self, values: np.ndarray | list[Any]) -> np.ndarray:
        if isinstance(values, np.ndarray):
            return values
        kinds = set(map(type, values)) - {type(None)}
        if all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds):
            return np.array(values, float)
        distinct, codes = _factorize(values)
        numbers = np.empty(len(distinct))
        for code, value in enumerate(distinct):
            try:
                numbers[code] = self._number(value)
            except ValueError as error:
                raise ValueError(f"Row {(codes == code).argmax()}: {error}") from None
        return numbers[codes]

    def _number(self, value: Any) -> float:
        try:
            return read_number(value)
        except (ValueError, TypeError):
            raise ValueError(f"{self.name} must be a number, not {value!r}") from None


def row_values(names: tuple[str, ...], row: Any) -> Sequence[Any]:
    """A row's raw values in the order of `names`, from a mapping or from values in that order."""
    if hasattr(row, "items"):
        named = dict(row.items())
        return [named[key] for key in _find_keys(names, tuple(named))]
    values = np.asarray(row, object).ravel().tolist()
    if len(values) != len(names):
        raise ValueError(f"expected a mapping, or {len(names)} values, and got {len(values)}")
    return values


def encode_row(columns: Sequence[Column], row: Any) -> np.ndarray:
    """A packed observation from a mapping by name, or from values in the order of `columns`."""
    names = tuple(column.name for column in columns)
    values = np.asarray(row_values(names, row), object).ravel()  # A cell may be a list of one.
    if len(values) != len(columns):
        raise ValueError(f"expected {len(columns)} values, and got {len(values)}")
    return np.array([c.encode(v) for c, v in zip(columns, values, strict=True)], np.float32)


@lru_cache(maxsize=64)
def _find_keys(names: tuple[str, ...], keys: tuple[Any, ...]) -> list[Any]:
    """The key of a row that stands for each name. Most rows have the keys of the one before."""
    spelt = {plain_name(key): key for key in keys}
    if absent := [name for name in names if name not in spelt]:
        raise ValueError(f"it lacks {', '.join(absent[:8])}; use None for a missing value")
    return [spelt[name] for name in names]


def _factorize(values: np.ndarray | list[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct values, and each row's index among them."""
    if isinstance(values, np.ndarray):
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    # By type and text, since 1, 1.0 and True are equal but spelt differently, and NaN is unequal.
    seen: dict[tuple[type, str], int] = {}
    found = [seen.setdefault((type(value), str(value)), len(seen)) for value in values]
    codes = np.array(found, np.intp)
    first_rows = np.unique(codes, return_index=True)[1]
    return [values[row] for row in first_rows], codes


def _report(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def split_mask(
    mask: Any, sizes: tuple[int, ...], xp: Any, warn: Callable[[str], None]
) -> list[Any]:
    """Reads a mask for an action whose elements have these sizes.

    Args:
      mask: in a form that `Spec.read_mask_parts` lists, or None if all is legal.
      sizes: the number of values of each element.
      xp: the array library.
      warn: hears of a mask that could be read in two ways.

    Returns:
      Each element's flags, [size]. A mask over the combinations gives one array of those.

    Raises:
      ValueError: if it has none of the forms.
    """
    if mask is None:
        return [xp.ones(size, bool) for size in sizes]
    rows = [xp.asarray(row) for row in _innermost_rows(mask)]
    for row in rows:
        if row.dtype.kind not in "biuf" or (xp is np and not (row >= 0).all()):
            raise ValueError("expected true or 1 for a legal action, and false or 0 for others")
    lengths = tuple(row.size for row in rows)
    if lengths == sizes:
        return [row.ravel() > 0 for row in rows]
    flat = xp.concatenate([row.ravel() for row in rows])
    joint, total = math.prod(sizes), sum(sizes)
    is_table = len(set(lengths)) == 1 and (len(sizes) == 1 or np.shape(mask) == sizes)
    if lengths == (joint,) or (flat.size == joint and is_table):
        if lengths == (total,):
            warn(
                f"An action mask of {joint} flags is ambiguous here. It is read as one flag for "
                "each combination, with the last part varying fastest. If it is one mask for each "
                "part end to end, give those in a tuple."
            )
        return [flat > 0]
    if lengths == (total,):
        return list(xp.split(flat > 0, np.cumsum(sizes)[:-1]))
    if set(sizes) == {2} and flat.size == len(sizes) > 1 and flat.dtype.kind in "iu":
        if xp is np and (flat > 2).any():
            raise ValueError("expected 0 or 1 to fix a flag, and 2 to leave it free")
        if xp is np and not (flat == 2).any():
            warn(
                "An action mask with one number for each flag is ambiguous. It is read as "
                "Gymnasium does: 0 or 1 fixes the flag, and 2 leaves it free."
            )
        return [xp.stack([code != 1, code != 0]) for code in flat]
    raise ValueError(_explain_lengths(lengths, sizes))


def join_masks(parts: Sequence[Any]) -> Any:
    """Which combinations the flags of several elements allow. The last varies fastest."""
    legal = parts[0]
    for part in parts[1:]:
        legal = (legal[:, None] & part).ravel()
    return legal


def is_nested(mask: Any) -> bool:
    """Whether a mask holds other masks, rather than flags."""
    if getattr(mask, "dtype", object) != object:  # noqa: E721 - NumPy's types are only equal.
        return mask.ndim > 1
    if not isinstance(mask, list | tuple | np.ndarray) or getattr(mask, "ndim", 1) == 0:
        return False
    return any(isinstance(item, list | tuple) or np.ndim(item) for item in mask)


def _innermost_rows(mask: Any) -> list[Any]:
    if is_nested(mask):
        return [row for item in mask for row in _innermost_rows(item)]
    is_objects = isinstance(mask, np.ndarray) and mask.dtype == object
    return [mask.tolist() if is_objects else mask]


def _explain_lengths(lengths: tuple[int, ...], sizes: tuple[int, ...]) -> str:
    wanted = f"{math.prod(sizes)} flags"
    if len(sizes) > 1:
        wanted += f", or one mask for each part, of lengths {sizes}, in a tuple or end to end"
    if len(lengths) == 1:
        return f"expected {wanted}, got {lengths[0]}"
    ragged = "a ragged mask with " if len(set(lengths)) > 1 else ""
    return f"expected {wanted}, got {ragged}rows of lengths {lengths}"


MOST_LISTED_ACTIONS = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The observations and actions of a task.

    Any observation is packed into one array, so replays and loops never see its structure.
    A lone image keeps its shape and type. Other fields are laid end to end as float32, or as
    bytes if an image is among them.

    Attributes:
      fields: the leaves of an observation.
      action_sizes: the number of values of each element of an action. Agents choose an index
        into all their combinations.
      action_starts: the lowest value of each element.
      action_shape: the shape of the environment's own action; () for a plain integer.
      masked: whether the environment says which actions are legal.
      frame_stack: above 1, an observation's first axis holds this many frames, newest last,
        with zeros before an episode's start.
      left_out: the names of fields that a network cannot read, such as text.
      columns: for a table, the column behind each element of a packed observation.
      action_labels: for logs whose actions are not 0, 1, 2, ..., the label of each index.
      action_dtype: the type of the environment's own action. Comparisons ignore it.
      action_parts: of a Tuple action, its leaves. Their elements are those of `action_sizes`.
      mask_path: the keys that lead to a mask inside the observation, if it holds one.
        Comparisons ignore it.
    """

    fields: tuple[Field, ...]
    action_sizes: tuple[int, ...]
    action_starts: tuple[int, ...] = (0,)
    action_shape: tuple[int, ...] = ()
    masked: bool = False
    frame_stack: int = 1
    left_out: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    action_labels: tuple[Any, ...] = ()
    action_dtype: str = dataclasses.field(default="int64", compare=False)
    action_parts: tuple[Field, ...] = ()
    mask_path: tuple[str | int, ...] = dataclasses.field(default=(), compare=False)

    @cached_property
    def notices(self) -> Notices:
        """The warnings that have been given about this task's observations and masks."""
        return Notices()

    @cached_property
    def num_actions(self) -> int:
        """A, the number of actions that an agent chooses among."""
        return math.prod(self.action_sizes)

    @cached_property
    def lists_actions(self) -> bool:
        """Whether scores and masks have an entry for each action, as they do up to 100,000.

        Beyond that they have one for each value of each part of an action, end to end.
        """
        return self.num_actions <= MOST_LISTED_ACTIONS

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The lengths of the stretches of a row of scores, in each of which one is chosen."""
        return (self.num_actions,) if self.lists_actions else self.action_sizes

    def require_listed(self, what: str) -> None:
        """Raises a UserError that begins with `what`, unless the spec `lists_actions`."""
        if not self.lists_actions:
            raise UserError(
                f"{what} at most {MOST_LISTED_ACTIONS:,} actions, and this task has "
                f"{self.num_actions:,}."
            )

    def allows_any(self, mask: Any) -> Any:
        """Whether masks, [..., A], leave an action. The arrays may be NumPy's or JAX's."""
        if self.lists_actions:
            return mask.any(axis=-1)
        owner = np.repeat(np.arange(len(self.choices)), self.choices)
        in_part = owner == np.arange(len(self.choices))[:, None]
        return (mask[..., None, :] & in_part).any(axis=-1).all(axis=-1)

    @cached_property
    def has_images(self) -> bool:
        """Whether any field is a picture."""
        return any(field.kind == "image" for field in self.fields)

    @cached_property
    def packs_bytes(self) -> bool:
        """Whether a packed observation is the bytes of a picture and of other fields."""
        return self.has_images and len(self.fields) > 1

    @cached_property
    def obs_shape(self) -> tuple[int, ...]:
        """The shape of a packed observation."""
        if self.packs_bytes:
            return (sum(field.size * np.dtype(field.dtype).itemsize for field in self.fields),)
        if self.has_images:
            return self.fields[0].shape
        return (sum(field.size for field in self.fields),)

    @cached_property
    def obs_dtype(self) -> np.dtype:
        """The type of a packed observation."""
        return np.dtype("uint8" if self.packs_bytes else self.fields[0].dtype)

    @cached_property
    def _packed_form(self) -> tuple[tuple[int, ...], np.dtype] | None:
        """The shape and type of a raw observation that is its own packed form, if one can be."""
        first = self.fields[0]
        if self.columns or len(self.fields) > 1 or first.path or first.kind == "category":
            return None
        return self.obs_shape, self.obs_dtype

    def pack(self, obs: Any) -> np.ndarray:
        """A raw observation as one array.

        Args:
          obs: as the environment gives it or, for a table, a row: a mapping from column names to
            values, or the values in the order of `columns`.

        Returns:
          An array of `obs_shape` and `obs_dtype`.
        """
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._packed_form:
            return obs
        if self.columns:
            return encode_row(self.columns, obs)
        values = [field.read(obs) for field in self.fields]
        if self.has_images:
            for field in self.fields:
                self.note_rounding(field, np.asarray(field.find(obs)))
        if len(values) == 1:
            return values[0].reshape(self.obs_shape)
        return np.concatenate([value.view(self.obs_dtype) for value in values])

    def note_rounding(self, field: Field, values: np.ndarray) -> None:
        """Warns once if a field's values, of any shape, lose fractions when stored as bytes."""
        if field.dtype == "uint8" and values.dtype.kind == "f" and (values % 1).any():
            self.notices.warn(
                "The observation has fractions in a picture of bytes, and they are rounded down. "
                "To keep them, give its space the dtype float32."
            )

    def split(self, obs: np.ndarray) -> list[np.ndarray]:
        """Each field's stored values, [B, size], in packed observations, [B, ...]."""
        flat = obs.reshape(len(obs), math.prod(self.obs_shape))
        values, start = [], 0
        for field in self.fields:
            width = field.size * np.dtype(field.dtype).itemsize // self.obs_dtype.itemsize
            values.append(np.ascontiguousarray(flat[:, start : start + width]).view(field.dtype))
            start += width
        return values

    def pack_checked(self, obs: Any) -> np.ndarray:
        """`pack` for a user's input.

        Raises:
          UserError: if that is no observation, or is not finite.
        """
        try:
            packed = self.pack(obs)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(f"Give one observation, in its raw form ({error}).") from error
        if self.columns:
            is_finite = not np.isinf(packed).any()  # NaN is a missing value.
        elif self.packs_bytes:
            is_finite = all(np.isfinite(field.read(obs)).all() for field in self.fields)
        else:
            is_finite = bool(np.isfinite(packed).all())
        if not is_finite:
            raise UserError("The observation holds NaN or infinity.")
        return packed

    def read_mask_parts(self, mask: Any, xp: Any = np) -> list[Any]:
        """A mask in any usual form as the flags of each element of an action.

        Args:
          mask: A flags. For an action with several elements, also one mask for each, in a tuple
            or end to end. For flags as actions, also Gymnasium's codes: 0 or 1 fixes a flag,
            and 2 leaves it free. None allows all.
          xp: the array library; `jax.numpy` under `jit`.

        Returns:
          An array [size] for each of `action_sizes`. Where the mask is over the combinations of
            several elements, those have one array together.

        Raises:
          ValueError: if it has none of these forms.
        """
        if not (self.action_parts and is_nested(mask)):
            return split_mask(mask, self.action_sizes, xp, self.notices.warn)
        try:
            given = [part.find(mask) for part in self.action_parts]
        except (LookupError, TypeError):
            given = []
        if not given or len(mask) != 1 + int(self.action_parts[-1].path[0]):
            raise ValueError("expected one mask for each part of the Tuple action")
        flags = []
        for own, part in zip(given, self.action_parts, strict=True):
            flags += split_mask(own, part.sizes, xp, self.notices.warn)
        return flags

    def read_mask(self, mask: Any, xp: Any = np) -> Any:
        """A mask that `read_mask_parts` takes, as a flag for each action, [A]."""
        is_plain = type(mask) is np.ndarray and mask.shape == self.action_sizes == (mask.size,)
        if is_plain and mask.dtype.kind in "biu" and min(mask.tolist()) >= 0:  # Only for speed.
            return mask.astype(bool)
        parts = self.read_mask_parts(mask, xp)
        if self.lists_actions:
            return join_masks(parts)
        if len(parts) != len(self.choices):
            raise ValueError("with so many actions, it needs one mask for each part of an action")
        return xp.concatenate(parts)

    def mask_checked(self, mask: Any) -> np.ndarray:
        """A user's mask, in a form that `read_mask` takes, as flags, [A].

        Raises:
          UserError: if it has another form, or allows no action.
        """
        try:
            legal = self.read_mask(mask)
            if not self.allows_any(legal):
                raise ValueError("it allows no action")
        except ValueError as error:
            if not self.lists_actions:
                raise UserError(
                    f"Give a mask for each part of an action, of lengths {self.action_sizes}, and "
                    "allow a value in each."
                ) from None
            raise UserError(
                f"The mask must hold {sum(self.choices)} flags, in the order of the policy's "
                f"`actions`, and at least one must be true ({error})."
            ) from None
        return legal

    def holds_mask(self, field: Field) -> bool:
        """Whether a field of the observation is its mask, or a part of that."""
        return bool(self.mask_path) and field.path[: len(self.mask_path)] == self.mask_path

    def find_mask(self, obs: Any) -> Any:
        """The mask at `mask_path` of a raw observation, as it is there."""
        return Field(path=self.mask_path).find(obs)

    def masks_in(self, obs: np.ndarray) -> np.ndarray:
        """The masks at `mask_path` of packed observations, [B, ...], as flags, [B, A]."""
        leaves = {
            field.path[len(self.mask_path) :]: values.clip(0).reshape(len(obs), *field.shape)
            for field, values in zip(self.fields, self.split(obs), strict=True)
            if self.holds_mask(field)
        }
        legal = np.ones((len(obs), sum(self.choices)), bool)
        for row in range(len(obs)):
            mask = _nest_tuples({path: np.ceil(x[row]).astype(int) for path, x in leaves.items()})
            legal[row] = self.read_mask(mask)
        return legal

    def action(self, index: Any, xp: Any = np) -> Any:
        """The environment's own action for an agent's index.

        Args:
          index: from 0 to A - 1. The last element of an action varies fastest.
          xp: the array library; `jax.numpy` under `jit`.

        Returns:
          An integer, an array of `action_shape` and `action_dtype`, a tuple of such, or a label.
        """
        if self.action_labels:
            return self.action_labels[index]
        if not self.action_shape:
            if self.action_dtype == "int64":
                return index + self.action_starts[0]
            return _in_space(xp.asarray(index + self.action_starts[0]), (), self.action_dtype)
        digits = xp.array(xp.unravel_index(index, self.action_sizes))
        values = digits + xp.array(self.action_starts)
        if not self.action_parts:
            return _in_space(values, self.action_shape, self.action_dtype)
        leaves, start = {}, 0
        for part in self.action_parts:
            leaves[part.path] = _in_space(values[start : start + part.size], part.shape, part.dtype)
            start += part.size
        return _nest_tuples(leaves)

    def action_array(self, indices: np.ndarray) -> np.ndarray:
        """`action` for indices [B], as one array [B, ...]. Tuple actions are B objects."""
        if self.action_labels:
            return self._label_array[indices]
        if self.action_parts:
            return np.fromiter(map(self.action, indices), object, len(indices))
        if not self.action_shape:
            return (indices + self.action_starts[0]).astype(self.action_dtype, copy=False)
        digits = np.stack(np.unravel_index(indices, self.action_sizes), axis=1)
        values = (digits + self.action_starts).astype(self.action_dtype, copy=False)
        return values.reshape(len(indices), *self.action_shape)

    @cached_property
    def _label_array(self) -> np.ndarray:
        is_mixed = len(set(map(type, self.action_labels))) > 1
        return np.array(self.action_labels, object if is_mixed else None)

    def to_json(self) -> dict[str, Any]:
        """Its saved form. A spec that format 1 could already describe is written as it was."""
        record = dataclasses.asdict(self)
        for name in ("action_dtype", "action_parts", "mask_path"):
            if record[name] == getattr(Spec, name):
                del record[name]
        for column in record["columns"]:
            if column["span"] is None:
                del column["span"]
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Spec":
        """Undoes `to_json` and a trip through JSON."""

        def tuples(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in items.items()}

        fields = tuple(Field(**tuples(field)) for field in record["fields"])
        columns = tuple(Column(**tuples(column)) for column in record.get("columns", ()))
        parts = tuple(Field(**tuples(part)) for part in record.get("action_parts", ()))
        nested = {"fields": fields, "columns": columns, "action_parts": parts}
        return cls(**tuples({**record, **nested}))


def _in_space(values: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """Whole numbers in a space's shape and type. JAX keeps its own in place of int64."""
    typed = values if dtype == "int64" else values.astype(dtype)
    return typed.reshape(shape)[()]


def _nest_tuples(leaves: Mapping[tuple[Any, ...], Any]) -> Any:
    """Tuples within tuples, from their leaves by path, which come in order."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    return tuple(_nest_tuples(child) for child in children.values())


def uniform_actions(draws: Any, choices: tuple[int, ...], mask: Any) -> Any:
    """Turns numbers from [0, 1) into actions that are uniform over the legal ones.

    The arrays may be NumPy's or JAX's.

    Args:
      draws: [E]. For D choices that takes float64; float32 needs one for each, [D, E].
      choices: the `Spec`'s.
      mask: legal actions, [E, A], or None if all are.
    """
    if len(choices) == 1:
        return _uniform_choice(draws, choices[0], mask)
    index: Any = 0
    unused, start = draws, 0
    for number, size in enumerate(choices):
        legal = None if mask is None else mask[:, start : start + size]
        own = draws[number] if draws.ndim == 2 else unused
        index, start = index * size + _uniform_choice(own, size, legal), start + size
        unused = own * (size if legal is None else legal.sum(axis=-1)) % 1
    return index


def _uniform_choice(draws: Any, size: int, mask: Any) -> Any:
    if mask is None:
        return (draws * size).astype(np.int32)
    counts = mask.cumsum(axis=-1)
    thresholds = draws * counts[:, -1]
    return (counts > thresholds[:, None]).argmax(axis=-1)


def greedy_actions(scores: np.ndarray, mask: np.ndarray | None, draws: np.ndarray) -> np.ndarray:
    """The legal action with the highest of `scores` [E, A]. `draws` [E] break ties."""
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    for row in scores.tolist():
        if row.count(max(row)) > 1:
            best = scores == scores.max(axis=1, keepdims=True)
            return _uniform_choice(draws, scores.shape[1], best)
    return scores.argmax(1)


def epsilon_greedy(
    actions: Any, explores: Any, draws: Any, choices: tuple[int, ...], mask: Any
) -> Any:
    """`actions` [E], with a uniformly random legal one wherever an environment `explores` [E].

    The arrays may be NumPy's or JAX's.
    """
    random_actions = uniform_actions(draws, choices, mask)
    return actions.__array_namespace__().where(explores, random_actions, actions)


def best_actions(scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Flags the legal actions that share the highest score.

    Args:
      scores: [B, A].
      mask: legal actions, [B, A], or None if all are.

    Returns:
      [B, A], with at least one flag in each row that has a legal action.
    """
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    beaten = scores < scores.max(axis=1, keepdims=True)
    return ~beaten if mask is None else ~beaten & mask


def choose_actions(
    scores: np.ndarray,
    mask: np.ndarray | None,
    epsilon: float,
    draws: np.ndarray,
    choices: tuple[int, ...] = (),
) -> np.ndarray:
    """Epsilon-greedy actions, with ties broken at random.

    Args:
      scores: [B, A].
      mask: legal actions, [B, A], or None if all are.
      epsilon: the chance of a uniformly random legal action.
      draws: numbers from [0, 1), [2, B]. The first row decides who explores, and the second
        picks among the legal actions or the best ones.
      choices: the `Spec`'s; by default one among all the scores.

    Returns:
      Action indices, [B].
    """
    choices, best, start = choices or (scores.shape[1],), [], 0
    for size in choices:
        own, start = slice(start, start + size), start + size
        best.append(best_actions(scores[:, own], None if mask is None else mask[:, own]))
    greedy = uniform_actions(draws[1], choices, np.hstack(best))
    if not epsilon:
        return greedy
    return epsilon_greedy(greedy, draws[0] < epsilon, draws[1], choices, mask)


def action_probabilities(scores: np.ndarray, mask: np.ndarray | None, epsilon: float) -> np.ndarray:
    """The chance that `choose_actions` takes each action, [B, A], for the same arguments."""
    best = best_actions(scores, mask)
    legal = np.ones_like(best) if mask is None else mask
    greedy_share = (1 - epsilon) * best / best.sum(axis=1, keepdims=True)
    return greedy_share + epsilon * legal / legal.sum(axis=1, keepdims=True)


def with_rewards(memory: Any, reward: Any, xp: Any = np) -> Any:
    """A memory [E, M] whose last two columns say that it awaits no reward, and the last one [E]."""
    told = xp.stack([xp.zeros_like(reward), reward], axis=1).astype(memory.dtype)
    return xp.concatenate([memory[:, :-2], told], axis=1)


ONE_OBSERVATION = (
    "`predict` takes many observations, and this looks like one. Put it in a list, as in "
    "predict([obs]), or use `act`."
)


def frame_columns(frame: Any) -> list[tuple[Any, Any]] | None:
    """The name and the values of each column, or None if this is no data frame."""
    if hasattr(frame, "column_names") and hasattr(frame, "columns"):  # Arrow.
        return list(zip(frame.column_names, frame.columns, strict=True))
    if hasattr(frame, "get_columns"):  # Polars.
        return [(column.name, column) for column in frame.get_columns()]
    if hasattr(frame, "columns") and hasattr(frame, "items"):  # Pandas.
        return list(frame.items())
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        return [(name, frame[name]) for name in frame.dtype.names]
    return None


def is_sequence(value: Any) -> bool:
    """Whether a value holds many others, in order."""
    if isinstance(value, str | bytes | Mapping | set) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(value, "__len__")


def pack_table(columns: Sequence[Column], table: Any) -> np.ndarray:
    """Many rows as a policy that was trained on a table reads them.

    Args:
      columns: the policy's.
      table: a data frame, a mapping from names to columns, an array [B, C], or a list of rows.

    Returns:
      Packed observations, [B, C].
    """
    named = list(table.items()) if isinstance(table, Mapping) else frame_columns(table)
    cells = _by_row(columns, table) if named is None else _by_name(columns, named)
    packed = np.empty((len(cells[0]), len(columns)), np.float32)
    for place, (column, values) in enumerate(zip(columns, cells, strict=True)):
        try:
            packed[:, place] = column.encode_many(_plain_cells(column, values))
        except ValueError as error:
            raise UserError(f"{error}. Correct it, or use None for a missing value.") from None
    return packed


def _by_name(columns: Sequence[Column], named: list[tuple[Any, Any]]) -> list[Any]:
    found: dict[str, list[Any]] = {}
    for name, values in named:
        found.setdefault(plain_name(name), []).append(values)
    if absent := [column.name for column in columns if column.name not in found]:
        raise UserError(
            f"The table lacks {', '.join(absent[:8])}. Add each such column, with None for "
            "missing values."
        )
    if repeated := [column.name for column in columns if len(found[column.name]) > 1]:
        raise UserError(f"The table has several columns named {repeated[0]}. Keep one.")
    cells = [found[column.name][0] for column in columns]
    if not any(is_sequence(values) or isinstance(values, Mapping) for values in cells):
        raise UserError(ONE_OBSERVATION)
    for column, values in zip(columns, cells, strict=True):
        if not is_sequence(values) or getattr(values, "ndim", 1) != 1:
            raise UserError(f"The column {column.name} must be a list of one value for each row.")
        if len(values) != len(cells[0]):
            raise UserError(
                f"The column {column.name} has {len(values):,} rows, and {columns[0].name} has "
                f"{len(cells[0]):,}. Give columns of one length."
            )
    return cells


def _by_row(columns: Sequence[Column], rows: Any) -> list[Any]:
    if not is_sequence(rows):
        raise UserError(ONE_OBSERVATION)
    if isinstance(rows, np.ndarray) and rows.shape[1:] == (len(columns),):
        return list(rows.T)
    rows = _to_list(rows)
    if rows and not any(is_sequence(row) or hasattr(row, "items") for row in rows):
        if len(rows) == len(columns):
            raise UserError(ONE_OBSERVATION)
        raise UserError(
            f"A flat list of {len(rows):,} values does not say where each row ends. Give a data "
            f"frame, columns by name, or an array of shape [B, {len(columns)}]."
        )
    names, values = tuple(column.name for column in columns), []
    for number, row in enumerate(rows):
        try:
            values.append(row_values(names, row))
        except ValueError as error:
            raise UserError(f"Row {number} is no observation ({error}).") from None
    return [[row[place] for row in values] for place in range(len(columns))]


def _plain_cells(column: Column, values: Any) -> np.ndarray | list[Any]:
    """An array of numbers if that loses nothing, and otherwise a list of Python's values."""
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        return _to_list(values)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        return array.tolist() if array.dtype.kind in "OU" else _to_list(values)
    # Whole numbers with gaps have become floats, which would spell a label differently.
    if column.labels and array is not values and np.isnan(array).any():
        return _to_list(values)
    return array


def _to_list(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        return list(values)  # `tolist` would turn nanoseconds into integers.
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)


_NO_OBSERVATION = (ValueError, TypeError, LookupError)


class Observations(NamedTuple):
    """B raw observations, which are packed a few at a time so that pictures are not all copied.

    Attributes:
      size: B.
      pack: gives a slice of them as packed observations, or a UserError that names a bad row.
    """

    size: int
    pack: Callable[[slice], np.ndarray]


def read_observations(spec: Spec, batch: Any) -> Observations:
    """Recognises the form of a batch. `BasePolicy.predict` lists the forms.

    Raises:
      UserError: if it is one observation, or could be read in two ways.
    """
    if isinstance(batch, str | os.PathLike):
        raise UserError("`predict` takes a list, an array or a data frame, not text or a path.")
    if isinstance(batch, Iterator):
        batch = list(batch)
    if spec.columns:
        packed = pack_table(spec.columns, batch)
        return Observations(len(packed), packed.__getitem__)
    if (named := frame_columns(batch)) is not None:
        return _from_leaves(spec, _frame_leaves(spec, named))
    if not spec.fields[0].path:
        return _from_array(spec, batch)
    if isinstance(batch, Mapping):
        return _from_leaves(spec, [_batched_leaf(field, batch) for field in spec.fields])
    parts = _count_parts(spec)
    if parts and isinstance(batch, tuple) and batch:
        return _from_tuple(spec, batch, parts)
    return _from_structured_rows(spec, batch, parts)


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`, which also stacks an array whose elements are arrays."""
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def read_masks(spec: Spec, masks: Any, size: int) -> np.ndarray:
    """The masks of B observations as flags, [B, A]. `BasePolicy.predict` lists the forms.

    Raises:
      UserError: if they have another form, or one allows no action.
    """
    wanted = (
        f"The mask must have the shape [{size}, {sum(spec.choices)}]: for each observation, a flag "
        "for each of the policy's `actions`"
    )
    is_composite = len(spec.action_sizes) > 1
    if is_composite and isinstance(masks, tuple) and _holds_batches(masks, size):
        rows: Any = list(zip(*masks, strict=True))
    elif is_sequence(masks) and len(masks) == size:
        rows = masks if isinstance(masks, list | tuple) else np.asarray(masks)
    else:
        raise UserError(f"{wanted}.")
    legal = np.empty((size, sum(spec.choices)), bool)
    is_plain = isinstance(rows, np.ndarray) and rows.shape == legal.shape and not is_composite
    if is_plain and rows.dtype.kind in "biuf" and (rows >= 0).all():
        legal[:] = rows
    else:
        for number, row in enumerate(rows):
            try:
                legal[number] = spec.read_mask(row)
            except ValueError as error:
                raise UserError(f"{wanted} (row {number}: {error}).") from None
    if not (allowed := spec.allows_any(legal)).all():
        raise UserError(f"Row {allowed.argmin()} of the mask allows no action. Allow one.")
    return legal


def _holds_batches(masks: tuple[Any, ...], size: int) -> bool:
    """Whether a tuple has an array [B, ...] for each part of an action, rather than B masks."""
    return all(getattr(mask, "ndim", 0) > 1 and len(mask) == size for mask in masks)


def _from_array(spec: Spec, batch: Any) -> Observations:
    """For an observation that is one array or number."""
    (field,) = spec.fields
    if isinstance(batch, Mapping):
        raise UserError(
            f"This policy's observations have no names. Give an array of shape {_wanted(field)}."
        )
    if not is_sequence(batch):
        raise UserError(ONE_OBSERVATION)
    if not isinstance(batch, list | tuple):
        batch = np.asarray(batch)
        if batch.dtype != object:
            _check_shape(field, batch.shape)
            return _from_leaves(spec, [batch])
    if len(batch) and not is_sequence(batch[0]):
        _check_shape(field, (len(batch),))
    elif len(batch) and field.shape[:1] == (len(batch),) and _is_observation(spec, batch):
        _check_shape(field, np.shape(batch))
    return _from_rows(spec, batch)


def _from_tuple(spec: Spec, batch: tuple[Any, ...], parts: int) -> Observations:
    """For a Tuple space's batch, as a vector environment gives it."""
    try:
        holds_rows = any(isinstance(field.find(batch), tuple) for field in spec.fields)
    except _NO_OBSERVATION:
        holds_rows = True
    if holds_rows or (len(batch) > parts and not spec.left_out):
        raise UserError(
            f"A tuple is read as {parts} batched arrays, one for each part of an observation. "
            "Put whole observations in a list."
        )
    return _from_leaves(spec, [_batched_leaf(field, batch) for field in spec.fields])


def _from_structured_rows(spec: Spec, given: Any, parts: int | None) -> Observations:
    """For a list of dicts or tuples."""
    if not is_sequence(given):
        raise UserError(ONE_OBSERVATION)
    rows = list(given)
    if rows and not _is_observation(spec, rows[0]) and _is_observation(spec, given):
        raise UserError(ONE_OBSERVATION)
    if parts is None:
        return _from_rows(spec, rows)
    are_arrays = all(hasattr(row, "shape") and row.dtype != object for row in rows)
    if isinstance(given, list) and len(rows) == parts and are_arrays:
        raise UserError(
            "A list of arrays could hold observations, or one batched array for each of their "
            "parts. Give a list of tuples for the first, or a tuple of arrays for the second."
        )
    for number, row in enumerate(rows):
        if is_sequence(row) and len(row) > parts and not spec.left_out:
            raise UserError(
                f"Row {number} has {len(row):,} parts, and an observation has {parts}. Give a "
                "list of observations, or a tuple of batched arrays."
            )
    return _from_rows(spec, rows)


def _count_parts(spec: Spec) -> int | None:
    """The length of an observation that is a tuple, or None for a dict."""
    places = [field.path[0] for field in spec.fields]
    indices = [place for place in places if isinstance(place, int)]
    return 1 + max(indices) if indices == places else None


def _frame_leaves(spec: Spec, named: list[tuple[Any, Any]]) -> list[np.ndarray]:
    """A Dict's fields are found by name. Other spaces take all the columns, in order."""
    if spec.fields[0].path and isinstance(spec.fields[0].path[0], str):
        columns = dict(named)
        if absent := [_name(field) for field in spec.fields if _name(field) not in columns]:
            raise UserError(f"The data frame lacks {', '.join(absent[:8])}. Add each such column.")
        leaves = [_flat_column(_name(field), columns[_name(field)]) for field in spec.fields]
        for field, leaf in zip(spec.fields, leaves, strict=True):
            if len(leaf) and leaf.shape[1] != field.size:
                raise UserError(f"Each cell of {_name(field)} must have the shape {field.shape}.")
        return leaves
    flat = [_flat_column(name, values) for name, values in named]
    sizes = [field.size for field in spec.fields]
    if (width := sum(column.shape[1] for column in flat)) != sum(sizes):
        raise UserError(
            f"This policy takes {sum(sizes):,} unnamed numbers, and the data frame has {width:,} "
            "in a row. Select the observation's columns, in their order."
        )
    return np.split(np.concatenate(flat, axis=1), np.cumsum(sizes)[:-1], axis=1)


def _flat_column(name: Any, values: Any) -> np.ndarray:
    """A data frame's column as numbers, [B, size of a cell]."""
    try:
        array = as_array(values)
    except ValueError:
        raise UserError(f"The cells of the column {name} must all have one shape.") from None
    flat = array.reshape(len(array), math.prod(array.shape[1:]))
    return flat if flat.dtype.kind in "biuf" else _to_numbers(flat, 0, f" in the column {name}")


def _batched_leaf(field: Field, batch: Any) -> np.ndarray:
    try:
        leaf = as_array(field.find(batch))
    except _NO_OBSERVATION as error:
        raise UserError(
            f"The batch needs an array of shape {_wanted(field)} at {_name(field)} ({error!r})."
        ) from None
    _check_shape(field, leaf.shape)
    return leaf


def _check_shape(field: Field, shape: tuple[int, ...]) -> None:
    """Refuses anything but [B, ...] of a field's own shape or, except for pictures, flat."""
    if shape in (field.shape, ()):
        raise UserError(ONE_OBSERVATION)
    is_flat = field.kind != "image" and shape[1:] == (field.size,)
    if shape[1:] != field.shape and not is_flat and shape != (0,):
        where = f" at {_name(field)}" if field.path else ""
        raise UserError(
            f"The batch has the shape {list(shape)}{where}. Give {_wanted(field)}, with one "
            "observation in each row."
        )


def _from_leaves(spec: Spec, leaves: Sequence[np.ndarray]) -> Observations:
    for field, leaf in zip(spec.fields, leaves, strict=True):
        if len(leaf) != len(leaves[0]):
            raise UserError(
                f"The batch has {len(leaf):,} rows at {_name(field)}, and {len(leaves[0]):,} at "
                f"{_name(spec.fields[0])}. Give arrays of one length."
            )

    def pack(rows: slice) -> np.ndarray:
        return _pack_leaves(spec, [leaf[rows] for leaf in leaves], rows.start)

    return Observations(len(leaves[0]), pack)


def _from_rows(spec: Spec, rows: Any) -> Observations:
    return Observations(len(rows), functools.partial(_pack_rows, spec, rows))


def _pack_rows(spec: Spec, rows: Any, which: slice) -> np.ndarray:
    chosen = rows[which]
    try:
        leaves = [np.array([field.find(row) for row in chosen]) for field in spec.fields]
        shapes = [leaf.shape[1:] for leaf in leaves]
        if shapes == [field.shape for field in spec.fields]:
            return _pack_leaves(spec, leaves, which.start)
    except _NO_OBSERVATION:
        pass  # One at a time, the rows either fit after all or show which one does not.
    packed = []
    for number, row in enumerate(chosen, which.start):
        try:
            packed.append(spec.pack_checked(row))
        except ValueError as error:
            if error.__cause__ is None:
                raise UserError(f"Row {number} holds NaN or infinity.") from None
            cause = error.__cause__
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
            raise UserError(f"Row {number} is no observation ({reason}).") from None
    return np.stack(packed)


def _pack_leaves(spec: Spec, leaves: Sequence[np.ndarray], first_row: int) -> np.ndarray:
    """`Spec.pack_checked` for each field's values in B observations."""
    parts = []
    for field, leaf in zip(spec.fields, leaves, strict=True):
        values = leaf.reshape(len(leaf), field.size)
        where = f" at {_name(field)}" if field.path else ""
        if values.dtype.kind not in "biuf":
            values = _to_numbers(values, first_row, where)
        if field.kind == "category":
            values = values - np.asarray(field.starts)
            inside = (values >= 0) & (values < np.asarray(field.sizes))
            _require_rows(inside, first_row, f"is outside the observation space{where}")
            _require_rows(values % 1 == 0, first_row, f"has a fraction for a category{where}")
        if field.kind == "image":
            problem = f"needs a picture of whole numbers from 0 to {field.scale:g}{where}"
            _require_rows(~field.loses(values)[:, None], first_row, problem)
            spec.note_rounding(field, values)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = np.ascontiguousarray(values, field.dtype)
        if values.dtype.kind == "f":
            finite = np.isfinite(stored if stored.dtype.kind == "f" else values)
            _require_rows(finite, first_row, f"holds NaN or infinity{where}")
        parts.append(stored.view(spec.obs_dtype))
    return np.concatenate(parts, axis=1).reshape(-1, *spec.obs_shape)


def _to_numbers(values: np.ndarray, first_row: int, where: str) -> np.ndarray:
    """Text or Python's objects, [B, N], as floats."""
    if values.dtype.kind not in "OUS":
        raise UserError(f"The batch needs numbers{where}, not {values.dtype}. Convert them.")
    numbers = np.empty(values.shape)
    for place, row in enumerate(values):
        try:
            numbers[place] = row.astype(float)
        except (ValueError, TypeError) as error:
            raise UserError(f"Row {first_row + place} needs numbers{where} ({error}).") from None
    return numbers


def _require_rows(good: np.ndarray, first_row: int, problem: str) -> None:
    if not good.all():
        raise UserError(f"Row {first_row + good.all(axis=1).argmin()} {problem}.")


def _is_observation(spec: Spec, obs: Any) -> bool:
    """Whether it has the structure and the sizes of one, whatever its values."""
    try:
        return all(np.size(field.find(obs)) == field.size for field in spec.fields)
    except _NO_OBSERVATION:
        return False


def _name(field: Field) -> str:
    return ".".join(map(str, field.path))


def _wanted(field: Field) -> str:
    return f"[{', '.join(map(str, ('B', *field.shape)))}]"


def read_memory(memory: ArrayLike, first: np.ndarray | None, size: int) -> np.ndarray:
    """A caller's memory for `size` rows, [B, M], of a policy whose `first` one is [1, M]."""
    if first is None:
        raise UserError("This policy has no memory. Leave memory= out.")
    shape = (size, first.shape[1])
    if (found := _read_matrix(memory, shape)) is None:
        raise UserError(
            f"The memory must have the shape {list(shape)}. Give the `memory` of the last "
            "prediction for the same rows, or None to start afresh."
        )
    if not np.isfinite(found).all():
        raise UserError("The memory holds NaN or infinity. To restart some rows, use `forget`.")
    return found.astype(np.float32, copy=False)


def read_done(done: ArrayLike, size: int) -> np.ndarray:
    """Which of `size` episodes have ended, as flags."""
    flags = np.asarray(done, bool)
    if flags.shape != (size,):
        raise UserError(f"done must hold {size} flags, one for each row of the memory.")
    return flags


def add_rewards(memory: np.ndarray, reward: ArrayLike) -> np.ndarray:
    """A memory that reads rewards, [B, M], once it is told a caller's, [B]."""
    rewards = _read_matrix(np.reshape(reward, (-1, 1)), (len(memory), 1))
    if rewards is None or not np.isfinite(rewards).all():
        raise UserError(
            f"Give {len(memory)} finite reward(s). For those of a prediction, give its memory."
        )
    return with_rewards(memory, rewards[:, 0])


def require_rewards(memory: np.ndarray | None) -> None:
    """Raises if a memory that reads rewards still waits for one."""
    if memory is not None and memory[:, -2].any():
        raise UserError(
            "This policy chooses by what its episode has earned. After each step, call "
            "policy.remember(reward), or memory = policy.remember(rewards, memory) after "
            "predict. When an episode starts, call policy.reset()."
        )


def _read_matrix(given: Any, shape: tuple[int, int]) -> np.ndarray | None:
    """Numbers of this shape, or None if they are anything else."""
    try:
        array = as_array(given)
    except ValueError:
        return None
    if array.shape == (0,):
        array = array.reshape(0, shape[1])
    return array if array.shape == shape and array.dtype.kind in "biuf" else None


class MemoryReminders:
    """Follows the calls of a recurrent policy, for those that suit only one without a memory.

    None is certain to be a mistake, since a policy cannot see where an episode starts. So each
    warning stops for good once the caller has shown the right use.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._was_reset = self._was_asked = self._got_memory = False
        self._acted_on: np.ndarray | None = None
        self._last_rows: int | None = None

    def reset(self) -> None:
        self._was_reset, self._acted_on = True, None

    def acted(self, obs: np.ndarray) -> None:
        if self._acted_on is not None and not self._was_reset:
            self._notices.warn(
                "This policy has a memory, which runs on from one episode into the next. Call "
                "policy.reset() when each episode starts."
            )
        self._acted_on = obs.copy()

    def asked(self, obs: np.ndarray) -> None:
        """The caller wants values, which leave the memory as it is."""
        is_repeat = self._acted_on is not None and np.array_equal(obs, self._acted_on)
        if is_repeat and not self._was_asked:
            self._notices.warn(
                "`act` has already put this observation into the memory, so these values are for "
                "seeing it twice. Ask for values before calling `act`."
            )
        self._was_asked = True

    def predicted(self, rows: int, *, got_memory: bool) -> None:
        self._got_memory = self._got_memory or got_memory
        if rows == self._last_rows and not self._got_memory:
            self._notices.warn(
                "This policy has a memory, and without memory= every row starts a new episode. "
                "To go on, give the `memory` of the last prediction."
            )
        self._last_rows = rows


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """What a policy makes of B observations. Each field is a NumPy array, or None.

    Attributes:
      actions: the chosen actions in the environment's own form, or their labels, [B, ...].
      indices: their places in the policy's `actions`, and so on every axis A, [B].
      scores: what the policy maximises, under its risk measure and before any mask, [B, A].
      q_values: expected returns, [B, A]. None for an agent without action values.
      quantiles: return quantiles, [B, L, A]. None without `levels`, or without a distribution.
      memory: a recurrent policy's memory after these observations, [B, M]. None for any other.
      disagreement: the standard deviation of `q_values` over an ensemble, [B, A], or None.
    """

    actions: np.ndarray
    indices: np.ndarray
    scores: np.ndarray
    q_values: np.ndarray | None = None
    quantiles: np.ndarray | None = None
    memory: np.ndarray | None = None
    disagreement: np.ndarray | None = None


# `predict` pads each chunk to one of these sizes, so that it compiles four times at most.
_CHUNK_SIZES = (1, 8, 64, 512)
_CHUNK_NUMBERS = 1 << 22  # Bounds a chunk's inputs and outputs, and with them its temporaries.
_OUTPUTS_PER_ACTION = 32  # As many as a typical return distribution has.


class BasePolicy(abc.ABC):
    """Everything about a policy but its network.

    Args:
      spec: the task's observations and actions.
      first_memory: the memory at an episode's start, [1, M], or None.
      seed: the seed of ties and of random actions.
      reads_rewards: whether the memory must be told each reward.
    """

    def __init__(
        self, spec: Spec, first_memory: np.ndarray | None, seed: int, *, reads_rewards: bool = False
    ) -> None:
        self._spec, self._first_memory, self._reads_rewards = spec, first_memory, reads_rewards
        self._rng, self._notices = np.random.default_rng(seed), Notices()
        self._reminders: MemoryReminders | None = None
        self.reset()
        if first_memory is not None:  # Only now, since that reset was not the caller's.
            self._reminders = MemoryReminders(self._notices)

    @abc.abstractmethod
    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        """The `scores` and `memory` for packed observations, and `q_values` and `quantiles` if
        `values` and `levels` ask for them. Raises UserError if the agent has no such thing."""

    @abc.abstractmethod
    def _has(self, output: Literal["q_values", "quantiles"]) -> bool:
        """Whether `_run` can give this."""

    @property
    def actions(self) -> list[Any]:
        """What `act` returns for each action's number."""
        self._spec.require_listed("`actions` lists")
        return [self._spec.action(index) for index in range(self._spec.num_actions)]

    def reset(self) -> None:
        """Forgets all observations that `act` has seen. Call it when an episode starts."""
        self._memory = self._first_memory
        if self._reminders:
            self._reminders.reset()

    def act(self, obs: Any, mask: ArrayLike | None = None) -> Any:
        """The best legal action for one observation. Ties break at random.

        The observation enters any memory, so ask for its values before this call.

        Args:
          obs: a raw observation. For a policy that was trained on a table, a mapping from column
            names to values, or the values in the columns' order.
          mask: legal actions, [A], in the order of `actions`, or one mask for each part of an
            action, in a tuple or end to end. A mask inside the observation applies by itself.

        Returns:
          The action in the environment's own form, or its label.
        """
        packed = self._pack(obs)
        legal = self._legal(packed, mask)
        if self._reads_rewards:
            require_rewards(self._memory)
        outputs = self._run(packed, self._memory, False, None)
        self._memory = outputs["memory"]
        if self._reminders:
            self._reminders.acted(packed)
        draws = self._rng.random((2, 1))
        indices = choose_actions(outputs["scores"], legal, 0, draws, self._spec.choices)
        return self._spec.action(int(indices[0]))

    def scores(self, obs: Any) -> np.ndarray:
        """What `act` maximises for one raw observation, [A]. The memory stays as it is."""
        return self._ask(obs)["scores"][0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return for one raw observation. The memory stays as it is.

        Returns:
          [A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no action values.
        """
        return self._ask(obs, values=True)["q_values"][0]

    def disagreement(self, obs: Any) -> np.ndarray:
        """How far an ensemble's members differ on one raw observation. The memory stays as it is.

        Returns:
          The standard deviation of their `q_values`, [A]. It is large where training had little
          data, but it is no confidence interval.

        Raises:
          UserError: if the agent has no ensemble.
        """
        outputs = self._ask(obs, values=self._has("q_values"))
        if "disagreement" not in outputs:
            raise UserError("This policy has no ensemble. Train one, as with --agent=bootdqn.")
        return outputs["disagreement"][0]

    def quantiles(self, obs: Any, levels: Sequence[float]) -> np.ndarray:
        """Each action's return quantiles for one raw observation. The memory stays as it is.

        Args:
          obs: as in `act`.
          levels: L numbers from 0 to 1.

        Returns:
          [L, A], in the environment's units of reward.

        Raises:
          UserError: if the agent has no return distribution.
        """
        return self._ask(obs, levels=_read_levels(levels))["quantiles"][0]

    def predict(
        self,
        obs: Any,
        *,
        mask: ArrayLike | None = None,
        levels: Sequence[float] | None = None,
        memory: ArrayLike | None = None,
        epsilon: float = 0.0,
        seed: int | np.random.Generator | None = None,
    ) -> Prediction:
        """Actions, values and quantiles for B observations at once.

        Each row gets what `act`, `q_values` and `quantiles` would give it. The rows are
        independent, not the steps of one episode, and the memory that `act` keeps is not used.

        Args:
          obs: a list of raw observations, an array [B, ...], a dict or tuple of such arrays as a
            vector environment gives, or a pandas, Arrow or polars data frame. A policy that was
            trained on a table finds its columns by name, also in a dict, and ignores any others.
          mask: legal actions, [B, A], in the order of `actions`. Each row may have any form that
            `act` takes, and a tuple may hold an array [B, ...] for each part of an action.
          levels: L numbers from 0 to 1, at which to give quantiles.
          memory: for a recurrent policy, the `memory` of the last prediction, [B, M]. None starts
            every row's episode, and `forget` starts some.
          epsilon: each row's chance of a uniformly random legal action.
          seed: the seed of ties and of random actions. None continues the policy's own stream.

        Returns:
          A `Prediction`, with a row for each observation.

        Raises:
          UserError: for one observation in place of many, a shape that could be read in two
            ways, or a bad row. Rows are counted from 0.
        """
        batch = read_observations(self._spec, obs)
        legal = self._read_masks(mask, batch.size)
        before = None if memory is None else read_memory(memory, self._first_memory, batch.size)
        taus = None if levels is None else _read_levels(levels)
        if taus is not None and not self._has("quantiles"):
            taus = None
        if not isinstance(epsilon, int | float | np.number) or not 0 <= float(epsilon) <= 1:
            raise UserError(f"epsilon must be a number from 0 to 1, not {epsilon!r}.")
        rng = self._rng if seed is None else np.random.default_rng(seed)
        if self._reminders:
            self._reminders.predicted(batch.size, got_memory=before is not None)

        found: dict[str, np.ndarray] = {}
        for start in range(0, max(batch.size, 1), self._chunk_sizes[-1]):
            rows = slice(start, min(start + self._chunk_sizes[-1], batch.size))
            count = rows.stop - start
            size = next(size for size in self._chunk_sizes if size >= count)
            blank = np.zeros((0, *self._spec.obs_shape), self._spec.obs_dtype)
            chunk = self.predict_packed(
                _pad(batch.pack(rows) if count else blank, size),
                mask=None if legal is None else _pad(legal[rows], size),
                levels=taus,
                memory=None if before is None else _pad(before[rows], size),
                epsilon=epsilon,
                draws=_pad(rng.random((count, 2)), size).T,  # In the order that `act` draws them.
                values=self._has("q_values"),
            )
            for name, array in vars(chunk).items():
                if array is not None:
                    if name not in found:
                        found[name] = np.empty((batch.size, *array.shape[1:]), array.dtype)
                    found[name][rows] = array[:count]
        return Prediction(**found)

    def predict_packed(
        self,
        obs: np.ndarray,
        *,
        mask: np.ndarray | None = None,
        levels: np.ndarray | None = None,
        memory: np.ndarray | None = None,
        epsilon: float = 0.0,
        draws: np.ndarray | None = None,
        values: bool = False,
    ) -> Prediction:
        """`predict` for loops: one call of the network, with no checks, chunks or padding.

        It compiles once for each batch size.

        Args:
          obs: packed observations, [B, ...], as `bellmax.envs.make` and data sets give them.
          mask: legal actions, [B, A], as flags.
          levels: where to give quantiles, [L].
          memory: as in `predict`.
          epsilon: as in `predict`. It needs `draws`.
          draws: numbers from [0, 1), [2, B], for exploration and ties. None takes the first of
            the best actions.
          values: whether to give `q_values`.

        Raises:
          UserError: if `levels` or `values` ask for what the agent does not have.
        """
        if draws is None:
            if epsilon:
                raise UserError("epsilon needs draws, such as rng.random((2, len(obs))).")
            draws = np.zeros((2, len(obs)))
        if memory is None and self._first_memory is not None:
            memory = self._first_memory.repeat(len(obs), axis=0)
        if self._reads_rewards:
            require_rewards(memory)
        outputs = self._run(obs, memory, values, levels)
        legal = self._narrow(obs, mask)
        indices = choose_actions(outputs["scores"], legal, epsilon, draws, self._spec.choices)
        return Prediction(actions=self._spec.action_array(indices), indices=indices, **outputs)

    def remember(self, reward: ArrayLike, memory: np.ndarray | None = None) -> np.ndarray | None:
        """Tells the policy what its last action earned. Call it after each step, before `forget`.

        A policy that was trained with `static_cvar` needs this. Any other ignores it.

        Args:
          reward: the raw reward of the last `act` or, with `memory`, of each row, [B].
          memory: a prediction's, [B, M]. None stands for the memory that `act` keeps.

        Returns:
          The memory for the next prediction, or None if none was given.
        """
        if not self._reads_rewards:
            return memory
        if memory is not None:
            return add_rewards(np.asarray(memory), reward)
        assert self._memory is not None
        self._memory = add_rewards(self._memory, reward)
        return None

    def forget(self, memory: np.ndarray | None, done: ArrayLike) -> np.ndarray | None:
        """A prediction's memory, started afresh where an episode has ended.

        Args:
          memory: [B, M], or None, which stays None.
          done: flags, [B].
        """
        if memory is None or self._first_memory is None:
            return None
        return np.where(read_done(done, len(memory))[:, None], self._first_memory, memory)

    @cached_property
    def _chunk_sizes(self) -> list[int]:
        spec = self._spec
        row = sum(field.size for field in spec.fields) + _OUTPUTS_PER_ACTION * sum(spec.choices)
        return [size for size in _CHUNK_SIZES if size == 1 or size * row <= _CHUNK_NUMBERS]

    def _pack(self, obs: Any) -> np.ndarray:
        return self._spec.pack_checked(obs)[None]

    def _ask(
        self, obs: Any, *, values: bool = False, levels: np.ndarray | None = None
    ) -> dict[str, Any]:
        """The outputs for one raw observation, which does not enter the memory."""
        packed = self._pack(obs)
        if self._reminders:
            self._reminders.asked(packed)
        return self._run(packed, self._memory, values, levels)

    def _legal(self, obs: np.ndarray, mask: ArrayLike | None) -> np.ndarray | None:
        if mask is None:
            self._note_missing_mask()
        return self._narrow(obs, None if mask is None else self._spec.mask_checked(mask)[None])

    def _read_masks(self, mask: ArrayLike | None, size: int) -> np.ndarray | None:
        if mask is None:
            self._note_missing_mask()
        return None if mask is None else read_masks(self._spec, mask, size)

    def _narrow(self, obs: np.ndarray, mask: np.ndarray | None) -> np.ndarray | None:
        """`mask`, within any that the packed observations hold. An empty result leaves `mask`."""
        if not self._spec.mask_path:
            return mask
        given = True if mask is None else mask
        legal = self._spec.masks_in(obs) & given
        return np.where(self._spec.allows_any(legal)[:, None], legal, given)

    def _note_missing_mask(self) -> None:
        if self._spec.masked and not self._spec.mask_path:
            self._notices.warn(
                "This policy was trained with action masks, and without one it may choose a "
                "forbidden action. Give mask=."
            )


def _read_levels(levels: Any) -> np.ndarray:
    with contextlib.suppress(ValueError, TypeError):
        taus = np.atleast_1d(np.asarray(levels, np.float32))
        if taus.ndim == 1 and len(taus) and ((taus >= 0) & (taus <= 1)).all():
            return taus
    raise UserError("Quantile levels must be a list of numbers from 0 to 1.")


def _pad(array: np.ndarray, size: int) -> np.ndarray:
    """`array`, followed by rows of zeros up to `size`."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


PROGRAM = "program.jax"
QUANTILES = "quantiles.jax"


class Policy(BasePolicy):
    """An exported policy. `act` takes one raw observation, and `predict` many.

    Actions are numbered from 0, in the order of `actions`, in masks and in the arrays that come
    back. A recurrent policy remembers the observations given to `act`, until `reset`.

    Args:
      folder: the export; by default the folder that holds this file.
      seed: the seed of ties and of random actions.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, seed: int = 0) -> None:
        path = Path(folder or Path(__file__).parent)
        record = json.loads((path / "policy.json").read_bytes())

        def read(name: str) -> bytes:
            data = (path / name).read_bytes()
            if hashlib.sha256(data).hexdigest() != record["sha256"][name]:
                raise UserError(f"{path / name} is damaged. Copy or export it again.")
            return data

        def load(name: str) -> jax.export.Exported:
            data = bytearray(read(name))
            try:
                return _deserialize(data)
            except Exception as error:  # Each version of JAX raises its own.
                writer = record.get("jax", record["config"]["versions"]["jax"])
                raise UserError(
                    f"{path} was exported with jax {writer}, and jax {jax.__version__} cannot read "
                    f"it. Run pip install jax=={writer}, or export it again with this version: "
                    f"bellmax export {path} --out=NEW_FOLDER"
                ) from error

        with np.load(io.BytesIO(read("weights.npz")), allow_pickle=False) as archive:
            weights = dict(archive)
        for name, dtype in record.get("dtypes", {}).items():  # Such as bfloat16, kept as bits.
            weights[name] = weights[name].view(dtype)
        self._weights = jax.device_put(weights)

        program = load(PROGRAM)
        self._outputs = set(jax.tree.unflatten(program.out_tree, program.out_avals)[0])
        self._program = jax.jit(program.call)
        if QUANTILES in record["sha256"]:
            self._outputs.add("quantiles")
            self._quantiles = jax.jit(load(QUANTILES).call)

        shapes = record["memory_shapes"]
        first_memory = np.zeros((1, *shapes[0]), np.float32) if shapes else None
        super().__init__(
            Spec.from_json(record["config"]["spec"]),
            first_memory,
            seed,
            reads_rewards=record.get("reads_rewards", False),
        )

    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        if values or levels is not None:
            self._spec.require_listed("Values are given for")
        if values and not self._has("q_values"):
            raise UserError("This policy has no action values. Use `scores`.")
        if levels is not None and not self._has("quantiles"):
            raise UserError("This policy has no return distribution. Use `scores`.")
        before = [] if memory is None else [memory]
        found, after = self._program(self._weights, obs, before)
        outputs = {"scores": found["scores"], "memory": after[0] if after else None}
        if values:
            outputs |= {name: found[name] for name in ("q_values", "disagreement") if name in found}
        if levels is not None:
            outputs["quantiles"] = self._quantiles(self._weights, obs, before, levels)
        return jax.tree.map(np.array, outputs)

    def _has(self, output: str) -> bool:
        return output in self._outputs


def _deserialize(data: bytearray) -> jax.export.Exported:
    """Lowers the program too, since one from a newer JAX may fail only then."""
    program = jax.export.deserialize(data)
    arguments, _ = jax.tree.unflatten(program.in_tree, map(with_known_sizes, program.in_avals))
    jax.jit(program.call).lower(*arguments)
    return program


def with_known_sizes(array: Any) -> jax.ShapeDtypeStruct:
    """An array's shape and type, with 1 for each symbolic size."""
    shape = [1 if jax.export.is_symbolic_dim(size) else size for size in array.shape]
    return jax.ShapeDtypeStruct(shape, array.dtype)
