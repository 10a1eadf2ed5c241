"""A policy exported by Bellmax (Apache-2.0). It needs jax and flatbuffers alone.

    from policy import Policy

    action = Policy().act(observation)
"""

from collections.abc import Mapping
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from typing import Any, Literal
import contextlib
import dataclasses
import hashlib
import io
import jax
import json
import math
import numpy as np
import os
import unicodedata
import warnings


TRUE_WORDS = ("true", "t", "yes", "y", "on", "wahr", "vrai", "ja", "oui")
FALSE_WORDS = ("false", "f", "no", "n", "off", "falsch", "faux", "nein", "non")
# These stand for a missing value among numbers. Among text they are labels like any other.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n", "-", ".", "?")


def plain_text(text: Any) -> str:
    """Text without outer spaces, and with accents in their usual form."""
    return unicodedata.normalize("NFC", str(text).strip())


def plain_name(name: Any) -> str:
    """A column's name without regard to case and stray spaces."""
    return " ".join(plain_text(name).casefold().split())


def read_number(value: Any) -> float:
    """A raw value as a number, or NaN if it is missing."""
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
    """

    name: str
    labels: tuple[Any, ...] = ()
    filler: float | None = None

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

    def encode(self, value: Any) -> float:
        if self.labels:
            if (place := self.place(value)) < 0:
                _report(f"{self.name} = {value!r} was not in the data, so the column is ignored.")
            return place
        try:
            number = read_number(value)
        except (ValueError, TypeError):
            raise ValueError(f"{self.name} must be a number, not {value!r}") from None
        if math.isnan(number) and self.filler is not None:
            _report(f"{self.name} was never missing in the data, so its mean stands in.")
            return self.filler
        return number


def encode_row(columns: Sequence[Column], row: Any) -> np.ndarray:
    """A packed observation from a mapping by name, or from values in the order of `columns`."""
    if isinstance(row, Mapping) or hasattr(row, "items"):
        named = {plain_name(name): value for name, value in row.items()}
        if absent := [column.name for column in columns if column.name not in named]:
            raise ValueError(f"it lacks {', '.join(absent[:8])}; use None for a missing value")
        row = [named[column.name] for column in columns]
    values = np.asarray(row, object).ravel()
    if len(values) != len(columns):
        raise ValueError(f"expected a mapping, or {len(columns)} values, and got {len(values)}")
    return np.array([c.encode(v) for c, v in zip(columns, values, strict=True)], np.float32)


def _report(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of an observation.

    Attributes:
      path: the keys and indices that lead to it in a raw observation.
      kind: numbers, flags, indices that the network turns into one-hot vectors, or a picture.
      shape: its shape in a raw observation.
      starts: of categories, each element's lowest value.
      sizes: of categories, each element's number of values.
      dtype: the type that it is stored in.
      scale: of an image, the value of full brightness.
      channels_first: of an image with three axes, whether it is [C, H, W].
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
        return math.prod(self.shape)

    def find(self, obs: Any) -> Any:
        """This field of a raw observation, as it is there."""
        for key in self.path:
            obs = obs[key]
        return obs

    def read(self, obs: Any) -> np.ndarray:
        """This field of a raw observation, flat, with categories counted from 0."""
        value = np.asarray(obs := self.find(obs))
        if value.size != self.size or (self.kind == "image" and value.shape != self.shape):
            raise ValueError(f"expected shape {self.shape}, got {value.shape}")
        value = value.ravel()
        if self.kind == "category":
            index = value - np.asarray(self.starts)
            if not all(0 <= i < n for i, n in zip(index.tolist(), self.sizes, strict=True)):
                raise ValueError(f"{obs} is outside the observation space")
            value = index
        return value.astype(self.dtype, copy=False)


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

    @cached_property
    def num_actions(self) -> int:
        return math.prod(self.action_sizes)

    @cached_property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.fields)

    @cached_property
    def packs_bytes(self) -> bool:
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

    def pack(self, obs: Any) -> np.ndarray:
        """A raw observation as one array."""
        if self.columns:
            return encode_row(self.columns, obs)
        if len(self.fields) == 1:
            return self.fields[0].read(obs).reshape(self.obs_shape)
        return np.concatenate([field.read(obs).view(self.obs_dtype) for field in self.fields])

    def pack_checked(self, obs: Any) -> np.ndarray:
        """`pack` for a user's input. Raises ValueError if that is no observation."""
        try:
            packed = self.pack(obs)
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"Give one observation, in its raw form ({error}).") from error
        if np.isinf(packed).any() or (np.isnan(packed).any() and not self.columns):
            raise ValueError("The observation holds NaN or infinity.")
        return packed

    def mask_checked(self, mask: Any) -> np.ndarray:
        """A user's mask as flags, [A]. Raises ValueError if it allows no action."""
        legal = np.asarray(mask, bool)
        if legal.shape != (self.num_actions,) or not legal.any():
            raise ValueError(
                f"The mask must hold {self.num_actions} flags, at least one of them true."
            )
        return legal

    def action(self, index: Any, xp: Any = np) -> Any:
        """The environment's own action for an agent's index. Under `jit`, `xp` is `jax.numpy`."""
        if self.action_labels:
            return self.action_labels[index]
        if not self.action_shape:
            return index + self.action_starts[0]
        digits = xp.array(xp.unravel_index(index, self.action_sizes))
        return (digits + xp.array(self.action_starts)).reshape(self.action_shape)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Spec":
        """Undoes `dataclasses.asdict` and a trip through JSON."""

        def tuples(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in items.items()}

        fields = tuple(Field(**tuples(field)) for field in record["fields"])
        columns = tuple(Column(**tuples(column)) for column in record.get("columns", ()))
        return cls(**tuples({**record, "fields": fields, "columns": columns}))


class Policy:
    """The policy in `folder`, by default the one that holds this file.

    A recurrent policy remembers the observations given to `act`, until `reset`.

    Attributes:
      actions: what `act` returns for each position in `mask`, `scores` and `q_values`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, seed: int = 0) -> None:
        path = Path(folder or Path(__file__).parent)
        record = json.loads((path / "policy.json").read_bytes())

        def read(name: str) -> bytes:
            data = (path / name).read_bytes()
            if hashlib.sha256(data).hexdigest() != record["sha256"][name]:
                raise ValueError(f"{path / name} is damaged. Copy or export it again.")
            return data

        with np.load(io.BytesIO(read("weights.npz")), allow_pickle=False) as arrays:
            self._weights = jax.device_put(dict(arrays))
        self._program = jax.jit(jax.export.deserialize(bytearray(read("program.jax"))).call)
        self._spec = Spec.from_json(record["config"]["spec"])
        self._blank = [np.zeros((1, *shape), np.float32) for shape in record["memory_shapes"]]
        self._rng = np.random.default_rng(seed)
        self.actions = [self._spec.action(index) for index in range(self._spec.num_actions)]
        self.reset()

    def reset(self) -> None:
        """Forgets all earlier observations. Call it when an episode starts."""
        self._memory = self._blank

    def act(self, obs: Any, mask: Any = None) -> Any:
        """The best action among the legal ones in `mask`. Ties break at random."""
        legal = True if mask is None else self._spec.mask_checked(mask)
        outputs, self._memory = self._run(obs)
        scores = np.where(legal, outputs["scores"][0], -np.inf)
        return self.actions[self._rng.choice(np.flatnonzero(scores == scores.max()))]

    def scores(self, obs: Any) -> np.ndarray:
        """What `act` maximises. The memory stays as it is."""
        return np.array(self._run(obs)[0]["scores"])[0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return."""
        outputs, _ = self._run(obs)
        if "q_values" not in outputs:
            raise ValueError("This policy has no action values. Use `scores`.")
        return np.array(outputs["q_values"])[0]

    def _run(self, obs: Any) -> tuple[dict[str, Any], list[Any]]:
        return self._program(self._weights, self._spec.pack_checked(obs)[None], self._memory)
