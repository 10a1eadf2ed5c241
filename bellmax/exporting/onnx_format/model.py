"""A policy as an ONNX model that has passed its trial."""

import functools
import json
import logging
from typing import Any

import onnx

from bellmax.exporting.onnx_format import conversion, interface, trial
from bellmax.exporting.onnx_format.step import FloatSpec, step
from bellmax.exporting.refusal import Refusal, refusing
from bellmax.policies.forward import first_memory
from bellmax.policies.policy import Policy
from bellmax.settings import flatten, override
from bellmax.spaces.spec import Spec

FORMAT_VERSION = 1

_CURE = "Use --format=jax, or build the network from operations that jax2onnx supports."
_log = logging.getLogger("bellmax")


def build(policy: Policy) -> tuple[bytes, dict[str, Any]]:
    """The model's file, and the description of its inputs and outputs, which it also carries.

    Raises:
      Refusal: if there is no model that agrees with `policy`.
    """
    policy = _in_float32(policy)
    try:
        return _build(policy, in_turn=False)
    except Refusal:
        built = _build(policy, in_turn=True)
    _log.warning(
        "One of the network's operations cannot be converted for a whole batch, so the ONNX model "
        "takes a batch's rows in turn. It gives the same results, but large batches are slower."
    )
    return built


def _build(policy: Policy, *, in_turn: bool) -> tuple[bytes, dict[str, Any]]:
    learner, spec = policy.learner, policy.learner.spec
    inputs = interface.list_inputs(spec, first_memory(learner), learner.reads_rewards)
    labels = interface.numeric_labels(spec)
    with refusing("its network cannot be converted to ONNX", _CURE):
        if spec.packs_bytes:
            learner = learner.agent.bind(FloatSpec.of(spec))
        function = functools.partial(step, learner, policy.weights)
        model = conversion.convert(function, inputs, spec.action_dtype, labels, in_turn=in_turn)
        description = _describe(model, spec, inputs)
        model.metadata_props.add(key="bellmax", value=json.dumps(description))
        data = model.SerializeToString()
    with refusing("the ONNX model failed its trial", _CURE):
        trial.compare(data, policy, inputs)
    return data, description


def _in_float32(policy: Policy) -> Policy:
    """ONNX Runtime cannot compute in bfloat16 on a CPU. The parameters are float32 anyway."""
    agent = policy.learner.agent
    if flatten(agent).get("torso.dtype") != "bfloat16":
        return policy
    agent = override(agent, {"torso.dtype": "float32"})
    return Policy(agent.bind(policy.learner.spec), policy.weights)


def _describe(model: onnx.ModelProto, spec: Spec, inputs: list[interface.Input]) -> dict[str, Any]:
    outputs: dict[str, dict[str, Any]] = {}
    for output in model.graph.output:
        tensor = output.type.tensor_type
        outputs[output.name] = {
            "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
            "shape": [axis.dim_param or axis.dim_value for axis in tensor.shape.dim],
        }
    outputs["action"] |= interface.describe_action(spec)
    if "quantiles" in outputs:
        outputs["quantiles"]["levels"] = interface.LEVELS
    described = {entry.name: entry.to_json() for entry in inputs}
    return {"format_version": FORMAT_VERSION, "inputs": described, "outputs": outputs}
