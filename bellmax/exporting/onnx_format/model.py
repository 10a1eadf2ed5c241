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
from bellmax.policies.forward import has_output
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
    samples = _samples(policy)
    if flatten(policy.learner.agent).get("torso.dtype") == "bfloat16":
        # ONNX Runtime cannot compute in bfloat16 on a CPU. The parameters are float32 anyway.
        agent = override(policy.learner.agent, {"torso.dtype": "float32"})
        policy = Policy(agent.bind(policy.learner.spec), policy.weights)
    try:
        return _build(policy, samples=samples, row_by_row=False)
    except UserError:
        built = _build(policy, samples=samples, row_by_row=True)
    logging.getLogger("bellmax").warning(
        "One of the network's operations cannot be converted for a whole batch, so the ONNX model "
        "loops over the rows of a batch. It gives the same results, but large batches are slower."
    )
    return built


def _samples(policy: Policy) -> bool:
    """Checks whether the model must sample. Raises UserError if it must, and cannot."""
    learner = policy.learner
    has_logits = policy.stochastic and has_output(learner, policy.weights, "logits")
    is_greedy = learner.explore and learner.explore.is_greedy
    is_greedy = is_greedy and not flatten(learner.agent).get("noise")
    if policy.stochastic and not (has_logits or is_greedy):
        raise UserError(
            "This policy was scored by sampling, and an ONNX model can sample only from an "
            "actor-critic's or bc's action probabilities. Use --format=jax, or export the greedy "
            "policy with --stochastic=false."
        )
    return has_logits


def _build(policy: Policy, *, samples: bool, row_by_row: bool) -> tuple[bytes, dict[str, Any]]:
    learner, spec = policy.learner, policy.learner.spec
    inputs = interface.describe_inputs(learner)
    fed = inputs | interface.noise_input(spec) if samples else inputs
    with refusing("its network cannot be converted to ONNX", _ADVICE):
        if spec.packs_bytes:
            learner = learner.agent.bind(FloatSpec.of(spec))
        function = functools.partial(step, learner, policy.weights)
        model = conversion.convert(function, fed, spec, row_by_row=row_by_row)
        outputs = interface.describe_outputs(model, spec)
        if samples:
            outputs["action"]["sampled"] = True
        description = {"format_version": FORMAT_VERSION, "inputs": inputs, "outputs": outputs}
        model.metadata_props.add(key="bellmax", value=json.dumps(description))
        data = model.SerializeToString()
    with refusing("the ONNX model failed its check", _ADVICE):
        trial.compare(policy, Session(data, spec, fed).run, interface.LEVELS, _TOLERANCE)
        if samples:
            data = conversion.draw_noise_inside(model).SerializeToString()
        onnx.checker.check_model(data, full_check=True)
    return data, description
