"""A task's `Spec`, and its stored form. Exported policies include a copy of this file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from bellmax.spaces.action_masks import MaskSpec
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec(MaskSpec):
    """The observations and actions of a task.

    Every observation is packed into one array, so replay buffers and loops never see its
    structure. A lone image keeps its shape and type. Other fields are concatenated as float32, or
    as raw bytes if one of them is an image.

    Attributes:
      fields: the leaves of an observation.
      frame_stack: if above 1, an observation's first axis holds this many frames, newest last,
        with zeros before the start of an episode.
      left_out: the names of the fields that a network cannot read, such as text.
      columns: for a table, the column behind each element of a packed observation.
      action_sizes: the number of values in each action dimension. Agents choose an index into all
        their combinations.
      action_starts: the lowest value in each action dimension.
      action_shape: the shape of the environment's own action, which is () for an integer.
      action_labels: for logs whose actions are not 0, 1, 2, ..., the label of each index.
      action_dtype: the type of the environment's own action. Comparisons ignore it.
      action_parts: the leaves of a Tuple action. Their dimensions make up `action_sizes`.
      masked: whether the environment says which actions are legal.
      mask_path: the keys that lead to the action mask, if the observation holds it. Comparisons
        ignore it.
    """

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. Attributes added since format 1 are left out where unused."""
        record = dataclasses.asdict(self)
        for name in ("action_dtype", "action_parts", "mask_path"):
            if record[name] == getattr(Spec, name):
                del record[name]
        for column in record["columns"]:
            for name in ("span", "date_format"):
                if column[name] is None:
                    del column[name]
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Rebuilds a spec from the result of `to_json`, which may have passed through JSON."""

        def with_tuples(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in items.items()}

        values = with_tuples(record)
        for name, kind in (("fields", Field), ("columns", Column), ("action_parts", Field)):
            values[name] = tuple(kind(**with_tuples(item)) for item in record.get(name, ()))
        return cls(**values)
