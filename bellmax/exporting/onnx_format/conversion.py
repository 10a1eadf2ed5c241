"""From a JAX function of one row to an ONNX model for any batch size, through jax2onnx."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from bellmax.exporting.onnx_format import tracing
from bellmax.exporting.onnx_format.interface import Input
from bellmax.exporting.onnx_format.side_effects import leaving_no_trace

OPSET = 21
_OUTPUTS = ("action", "scores", "q_values", "disagreement", "quantiles", "memory")


def convert(
    step: Callable[[dict[str, Any]], dict[str, Any]],
    inputs: Sequence[Input],
    action_dtype: str,
    labels: np.ndarray | None,
    *,
    in_turn: bool,
) -> onnx.ModelProto:
    """Writes `step` as a model.

    Args:
      step: from one row of each input to one row of each output, by name.
      inputs: what it takes. It gets int32 in place of int64, which JAX lacks.
      action_dtype: the type that the output `action` is cast to.
      labels: if given, `action` is an index into these, and the model gives the label.
      in_turn: whether the model loops over its rows. That is slower, but more operations allow it.
    """
    names = [entry.name for entry in inputs]
    rows = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
    outputs: list[str] = []

    def positional(*row: Any) -> list[Any]:
        found = step(dict(zip(names, row, strict=True)))
        outputs[:] = [name for name in _OUTPUTS if name in found]
        return [found[name] for name in outputs]

    one = tracing.simplify(positional, rows)
    batched = _in_turn(one) if in_turn else jax.vmap(one)
    batches = [jax.ShapeDtypeStruct(("batch", *row.shape), row.dtype) for row in rows]
    with leaving_no_trace():
        import jax2onnx

        model = jax2onnx.to_onnx(
            batched, batches, model_name="policy", opset=OPSET, return_mode="ir"
        )
    _tidy(model)
    _connect_inputs(model.graph, inputs)
    _connect_outputs(model.graph, outputs, action_dtype, labels)
    return ir.to_proto(model)


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *batches: jax.lax.map(lambda row: function(*row), batches)


def _tidy(model: ir.Model) -> None:
    """Removes the converter's notes, which can hold stack traces and so this machine's paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.type is None:  # Saving would warn of each shape that has no type.
                value.shape = None


def _connect_inputs(graph: ir.Graph, inputs: Sequence[Input]) -> None:
    """Puts inputs with their own names and types before the converter's."""
    for place, (inner, entry) in enumerate(zip(list(graph.inputs), inputs, strict=True)):
        outer = ir.val(entry.name, _type(entry.dtype), ["batch", *entry.shape])
        cast = ir.node("Cast", [outer], {"to": inner.dtype})
        graph.insert_before(graph[0], cast)
        inner.replace_all_uses_with(cast.outputs[0])
        graph.inputs[place] = outer


def _connect_outputs(
    graph: ir.Graph, names: Sequence[str], action_dtype: str, labels: np.ndarray | None
) -> None:
    """Puts outputs with their own names and types after the converter's."""
    for place, (inner, name) in enumerate(zip(list(graph.outputs), names, strict=True)):
        assert inner.shape is not None
        if name == "action" and labels is not None:
            outer = ir.val(name, _type(labels.dtype), ["batch"])
            table = ir.node("Constant", [], {"value": ir.tensor(labels)})
            graph.extend([table, ir.node("Gather", [table.outputs[0], inner], outputs=[outer])])
        else:
            dtype = _type(action_dtype if name == "action" else "float32")
            outer = ir.val(name, dtype, ir.Shape(["batch", *inner.shape.dims[1:]]))
            graph.append(ir.node("Cast", [inner], {"to": dtype}, outputs=[outer]))
        graph.outputs[place] = outer


def _type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
