"""What an ONNX model takes and gives, and how its manifest describes that."""

import dataclasses
from typing import Any

import numpy as np

from bellmax.envs.images import name_of
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
MASK, MEMORY, REWARD = "mask", "memory_in", "reward"


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model.

    Attributes:
      name: its name there.
      dtype: its type there.
      shape: that of one row.
      notes: what else the manifest says of it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Its entry in the manifest."""
        return {"dtype": self.dtype, "shape": ["batch", *self.shape], **self.notes}


def list_inputs(spec: Spec, first_memory: np.ndarray | None, reads_rewards: bool) -> list[Input]:
    """A model's inputs, starting with the `observation_inputs`.

    Args:
      spec: the task.
      first_memory: the joined memory at an episode's start, [1, M], or None.
      reads_rewards: whether the memory must be told each reward.
    """
    inputs = observation_inputs(spec)
    if spec.masked and not spec.mask_path:
        inputs.append(Input(MASK, "bool", (sum(spec.choices),)))
    if first_memory is not None:
        notes = {"first": first_memory[0].tolist()}
        inputs.append(Input(MEMORY, "float32", first_memory.shape[1:], notes))
    if reads_rewards:
        inputs.append(Input(REWARD, "float32", ()))
    return inputs


def observation_inputs(spec: Spec) -> list[Input]:
    """One for each of a table's columns, or else for each field."""
    if spec.columns:
        return [_column_input(column) for column in spec.columns]
    return [_field_input(field) for field in spec.fields]


def numeric_labels(spec: Spec) -> np.ndarray | None:
    """The actions' labels, [A], if all are numbers. `action` then holds those."""
    labels = spec.action_labels
    is_numeric = labels and all(isinstance(label, int | float) for label in labels)
    return np.array(labels) if is_numeric else None


def describe_action(spec: Spec) -> dict[str, Any]:
    """What the manifest says of `action`, beside its shape and type."""
    if spec.action_labels:
        holds = "index" if numeric_labels(spec) is None else "label"
        return {"holds": holds, "labels": list(spec.action_labels)}
    notes = {"holds": "action", "sizes": spec.action_sizes, "starts": spec.action_starts}
    if spec.action_parts:
        notes["parts"] = [{"path": part.path, "shape": part.shape} for part in spec.action_parts]
    return notes


def _field_input(field: Field) -> Input:
    dtype = "int64" if field.kind == "category" else field.dtype
    return Input(name_of(field), dtype, field.shape, {"path": field.path})


def _column_input(column: Column) -> Input:
    name = f"obs.{column.name}"
    if column.labels:
        return Input(name, "int64", (), {"column": column.name, "labels": list(column.labels)})
    unit = {"unit": "days since 1970-01-01 UTC"} if column.date_format else {}
    return Input(name, "float32", (), {"column": column.name, **unit})
