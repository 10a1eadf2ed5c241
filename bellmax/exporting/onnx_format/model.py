"""Builds a policy's ONNX model, and checks it against the policy."""

import functools
import json
import logging
from typing import Any

import onnx

from bellmax.errors import UserError
from bellmax.exporting import trial
from bellmax.exporting.onnx_format import conversion, interface
from bellmax.exporting.onnx_format.session import Session
from bellmax.exporting.onnx_format.step import FloatSpec, step
from bellmax.exporting.refusal import refusing
from bellmax.policies.policy import Policy
from bellmax.settings import flatten, override

FORMAT_VERSION = 1

_ADVICE = "Use --format=jax, or build the network from operations that jax2onnx supports."
_TOLERANCE = 1e-3


def build(policy: Policy) -> tuple[bytes, dict[str, Any]]:
    """Returns the model's file, and the description of its inputs and outputs.

    Raises:
      UserError: if the network cannot be converted, or the model disagrees with `policy`.
    """
    if flatten(policy.learner.agent).get("torso.dtype") == "bfloat16":
        # ONNX Runtime cannot compute in bfloat16 on a CPU. The parameters are float32 anyway.
        agent = override(policy.learner.agent, {"torso.dtype": "float32"})
        policy = Policy(agent.bind(policy.learner.spec), policy.weights)
    try:
        return _build(policy, row_by_row=False)
    except UserError:
        built = _build(policy, row_by_row=True)
    logging.getLogger("bellmax").warning(
        "One of the network's operations cannot be converted for a whole batch, so the ONNX model "
        "loops over the rows of a batch. It gives the same results, but large batches are slower."
    )
    return built


def _build(policy: Policy, *, row_by_row: bool) -> tuple[bytes, dict[str, Any]]:
    learner, spec = policy.learner, policy.learner.spec
    inputs = interface.describe_inputs(learner)
    with refusing("its network cannot be converted to ONNX", _ADVICE):
        if spec.packs_bytes:
            learner = learner.agent.bind(FloatSpec.of(spec))
        function = functools.partial(step, learner, policy.weights)
        model = conversion.convert(function, inputs, spec, row_by_row=row_by_row)
        outputs = interface.describe_outputs(model, spec)
        description = {"format_version": FORMAT_VERSION, "inputs": inputs, "outputs": outputs}
        model.metadata_props.add(key="bellmax", value=json.dumps(description))
        data = model.SerializeToString()
    with refusing("the ONNX model failed its check", _ADVICE):
        onnx.checker.check_model(data, full_check=True)
        trial.compare(policy, Session(data, spec, inputs).run, interface.LEVELS, _TOLERANCE)
    return data, description
