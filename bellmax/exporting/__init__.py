"""Writing a policy that runs without Bellmax."""

import contextlib
import inspect
import os
import re
from pathlib import Path
from typing import Any

import jax
from jax import Array

from bellmax import columns, spec
from bellmax.agents import Learner, states
from bellmax.errors import UserError
from bellmax.exporting import runtime
from bellmax.runs.reading import Trained
from bellmax.storage import exports
from bellmax.storage.drafts import drafting

_FRAMES = "jax_traceback_in_locations_limit"
_PREFACE = '''"""A policy exported by Bellmax (Apache-2.0). It needs jax and flatbuffers alone.

    from policy import Policy

    action = Policy().act(observation)
"""
'''


def export(run: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> Path:
    """Writes a run's policy, with its preprocessing and labels, into the new folder `out`.

    The `policy.py` there runs it without Bellmax, and `load` opens the folder too.
    """
    trained = Trained.open(run)
    learner = trained.policy(trained.config()).learner
    memory = jax.tree.leaves(learner.initial_memory(1))
    record = {name: trained.header[name] for name in ("steps", "updates", "config")}
    record["memory_shapes"] = [leaf.shape[1:] for leaf in memory]
    with drafting(out, exports.MANIFEST) as folder:
        program = _program(learner, exports.flatten(trained.weights), memory)
        others = {"program.jax": program, "policy.py": _source().encode()}
        exports.write(folder, record, trained.weights, others)
    return Path(out)


def _program(learner: Learner, flat: dict[str, Any], memory: list[Array]) -> bytes:
    """(weights, obs [B, ...], memory) -> (outputs, memory), for any B and any kind of device."""
    structure = jax.tree.structure(learner.initial_memory(1))

    def one(flat: dict[str, Array], obs: Array, leaves: list[Array]) -> Any:
        weights = states.weights_from_plain(exports.unflatten(flat))
        obs, before = obs[None], jax.tree.unflatten(structure, [x[None] for x in leaves])
        after = learner.observe(weights, obs, before)
        outputs = {"scores": learner.scores(weights, obs, memory=after)}
        with contextlib.suppress(UserError):
            outputs["q_values"] = learner.q_values(weights, obs)
        return jax.tree.map(lambda x: x[0], (outputs, jax.tree.leaves(after)))

    (size,) = jax.export.symbolic_shape("batch")
    obs = jax.ShapeDtypeStruct((size, *learner.spec.obs_shape), learner.spec.obs_dtype)
    leaves = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in memory]
    many = jax.jit(jax.vmap(one, (None, 0, 0)))
    # Source locations would put this machine's paths into the program.
    frames = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        exported = jax.export.export(many, platforms=("cpu", "cuda", "tpu"))(flat, obs, leaves)
    finally:
        jax.config.update(_FRAMES, frames)
    return bytes(exported.serialize())


def _source() -> str:
    """The modules that preprocess and act, as one file."""
    imports, bodies = set(), []
    for module in (columns, spec, runtime):
        text = inspect.getsource(module).split("\n", 1)[1]
        imports |= set(re.findall(r"^(?:import|from) (?!bellmax).*$", text, re.MULTILINE))
        bodies.append(re.sub(r"^(import|from) .*\n", "", text, flags=re.MULTILINE).strip())
    return "\n\n\n".join([_PREFACE + "\n" + "\n".join(sorted(imports)), *bodies]) + "\n"
