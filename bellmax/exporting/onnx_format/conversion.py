"""Converts a JAX function of one row to an ONNX model for any batch size, with jax2onnx."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from bellmax.exporting.onnx_format import interface, tracing
from bellmax.exporting.onnx_format.side_effects import leaving_no_trace
from bellmax.exporting.programs import map_rows
from bellmax.exporting.trial import OUTPUTS
from bellmax.spaces.spec import Spec

OPSET = 21


def convert(
    step: Callable[..., Any], inputs: interface.Tensors, spec: Spec, *, row_by_row: bool
) -> onnx.ModelProto:
    """Converts `step` to a model.

    Args:
      step: maps a dict with one row of each input to a dict with one row of each output.
      inputs: the model's inputs. `step` gets int32 in place of int64, which JAX lacks.
      spec: the task, which decides the type and the labels of the output `action`.
      row_by_row: whether the model loops over its rows. That is slower, but supports more
        operations.
    """
    batches = [
        jax.ShapeDtypeStruct(tensor["shape"], jax.dtypes.canonicalize_dtype(tensor["dtype"]))
        for tensor in inputs.values()
    ]
    outputs: list[str] = []

    def positional(*row: Any) -> list[Any]:
        found = step(dict(zip(inputs, row, strict=True)))
        outputs[:] = [name for name in ("action", *OUTPUTS, "valid") if name in found]
        return [found[name] for name in outputs]

    rows = [jax.ShapeDtypeStruct(batch.shape[1:], batch.dtype) for batch in batches]
    batched = (map_rows if row_by_row else jax.vmap)(tracing.simplify(positional, rows))
    with leaving_no_trace():
        import jax2onnx

        model = jax2onnx.to_onnx(
            batched, batches, model_name="policy", opset=OPSET, return_mode="ir"
        )
    _remove_metadata(model)
    _connect_inputs(model.graph, inputs)
    _connect_outputs(model.graph, outputs, spec)
    return ir.to_proto(model)


def draw_noise_inside(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces the input `NOISE` with standard Gumbel noise that the model draws for itself."""
    model = ir.from_proto(proto)
    graph, nodes = model.graph, list[ir.Node]()
    noise = next(value for value in graph.inputs if value.name == interface.NOISE)
    assert noise.shape is not None

    def add(operation: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        output = ir.val(f"{interface.NOISE}_{len(nodes)}")
        nodes.append(ir.node(operation, inputs, attributes, outputs=[output]))
        return output

    batch, width = (
        add("Shape", graph.inputs[0], end=1),
        add("Constant", value_ints=[noise.shape[1]]),
    )
    zeros = add("ConstantOfShape", add("Concat", batch, width, axis=0))
    uniform = add("RandomUniformLike", zeros, low=1e-20, high=1.0)
    noise.replace_all_uses_with(add("Neg", add("Log", add("Neg", add("Log", uniform)))))
    graph.insert_before(graph[0], nodes)
    graph.inputs.remove(noise)
    return ir.to_proto(model)


def _remove_metadata(model: ir.Model) -> None:
    """Removes the converter's notes, which can hold stack traces with this machine's paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.type is None:  # Saving would warn about each shape that has no type.
                value.shape = None


def _connect_inputs(graph: ir.Graph, inputs: interface.Tensors) -> None:
    """Replaces the converter's inputs with ones that have the manifest's names and types."""
    for index, (name, tensor) in enumerate(inputs.items()):
        inner, outer = graph.inputs[index], ir.val(name, _type(tensor["dtype"]), tensor["shape"])
        cast = ir.node("Cast", [outer], {"to": inner.dtype})
        graph.insert_before(graph[0], cast)
        inner.replace_all_uses_with(cast.outputs[0])
        graph.inputs[index] = outer


def _connect_outputs(graph: ir.Graph, names: Sequence[str], spec: Spec) -> None:
    """Names and casts the converter's outputs, and looks up an action's numeric label."""
    labels = interface.numeric_labels(spec)
    for index, (inner, name) in enumerate(zip(list(graph.outputs), names, strict=True)):
        assert inner.shape is not None
        if name == "action" and labels is not None:
            outer = ir.val(name, _type(labels.dtype), ["batch"])
            table = ir.node("Constant", [], {"value": ir.tensor(labels)})
            graph.extend([table, ir.node("Gather", [table.outputs[0], inner], outputs=[outer])])
        else:
            dtype = _type({"action": spec.action_dtype, "valid": "bool"}.get(name, "float32"))
            outer = ir.val(name, dtype, ir.Shape(["batch", *inner.shape.dims[1:]]))
            graph.append(ir.node("Cast", [inner], {"to": dtype}, outputs=[outer]))
        graph.outputs[index] = outer


def _type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))
