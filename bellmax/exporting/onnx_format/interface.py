"""Describes the inputs and outputs of an ONNX model, as its manifest lists them."""

from typing import Any

import numpy as np
import onnx

from bellmax.agents import Learner
from bellmax.envs.images import name_of
from bellmax.policies.forward import first_memory
from bellmax.spaces.columns import Column
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
MASK, MEMORY, REWARD = "mask", "memory_in", "reward"
NOISE = "gumbel_noise"  # A policy that samples has this input until `draw_noise_inside` removes it.

# For each name, the tensor's "dtype", its "shape" (which starts with "batch") and further details.
Tensors = dict[str, dict[str, Any]]


def describe_inputs(learner: Learner) -> Tensors:
    """Lists a model's inputs, starting with the `observation_inputs`."""
    spec, inputs = learner.spec, observation_inputs(learner.spec)
    if spec.masked and not spec.mask_path:
        inputs[MASK] = _tensor("bool", (sum(spec.choices),))
    if (memory := first_memory(learner)) is not None:
        inputs[MEMORY] = _tensor("float32", memory.shape[1:], first=memory[0].tolist())
    if learner.reads_rewards:
        inputs[REWARD] = _tensor("float32", ())
    return inputs


def noise_input(spec: Spec) -> Tensors:
    """Describes the input that is added to the log-probabilities of a policy that samples."""
    return {NOISE: _tensor("float32", (spec.num_actions,))}


def observation_inputs(spec: Spec) -> Tensors:
    """Lists one input for each column of a table, or else for each field of an observation."""
    if spec.columns:
        return {f"obs.{column.name}": _column_input(column) for column in spec.columns}
    return {name_of(field): _field_input(field) for field in spec.fields}


def describe_outputs(model: onnx.ModelProto, spec: Spec) -> Tensors:
    """Lists the outputs of a converted model."""
    outputs: Tensors = {}
    for output in model.graph.output:
        tensor = output.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        shape = tuple(axis.dim_param or axis.dim_value for axis in tensor.shape.dim[1:])
        outputs[output.name] = _tensor(dtype, shape)
    outputs["action"] |= _describe_action(spec)
    if "quantiles" in outputs:
        outputs["quantiles"]["levels"] = LEVELS
    return outputs


def numeric_labels(spec: Spec) -> np.ndarray | None:
    """Returns the actions' labels, [A], if all are numbers. The output `action` is then a label."""
    labels = spec.action_labels
    is_numeric = labels and all(isinstance(label, int | float) for label in labels)
    return np.array(labels) if is_numeric else None


def _describe_action(spec: Spec) -> dict[str, Any]:
    if spec.action_labels:
        holds = "index" if numeric_labels(spec) is None else "label"
        return {"holds": holds, "labels": list(spec.action_labels)}
    details = {"holds": "action", "sizes": spec.action_sizes, "starts": spec.action_starts}
    if spec.action_parts:
        details["parts"] = [{"path": part.path, "shape": part.shape} for part in spec.action_parts]
    return details


def _field_input(field: Field) -> dict[str, Any]:
    dtype = "int64" if field.kind == "category" else field.dtype
    return _tensor(dtype, field.shape, path=field.path)


def _column_input(column: Column) -> dict[str, Any]:
    if column.labels:
        return _tensor("int64", (), column=column.name, labels=list(column.labels))
    unit = {"unit": "days since 1970-01-01 UTC"} if column.date_format else {}
    return _tensor("float32", (), column=column.name, **unit)


def _tensor(dtype: str, row_shape: tuple[int, ...], **details: Any) -> dict[str, Any]:
    return {"dtype": dtype, "shape": ["batch", *row_shape], **details}
