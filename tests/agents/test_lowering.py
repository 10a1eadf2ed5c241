"""Every update lowers for accelerators, to operations that are quick when made deterministic.

By default, each agent meets vectors, and each torso and kind of learner meets images.
BELLMAX_END_TO_END=pairs gives every agent every torso.
"""

import itertools
import os
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

from bellmax import agents
from bellmax.hardware import device, keys
from bellmax.networks import Impala, Torso
from bellmax.replay.device import Ring, batch_shapes
from bellmax.replay.windows import Window
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.agents import exhaustive
from tests.helpers import vector_spec

IMAGES = Spec(fields=(Field(kind="image", shape=(36, 36, 2)),), action_sizes=(3,))
AGENTS = [name for name, cls in agents.Agent.choices.items() if "bellmax." in cls.__module__]
TORSOS = [name for name, cls in Torso.choices.items() if "bellmax." in cls.__module__]
PAIRS = list(zip(itertools.cycle(["dqn", "pqn", "bc", "recurrent_ppo"]), TORSOS))
if os.environ.get("BELLMAX_END_TO_END") == "pairs":
    PAIRS = list(itertools.product(AGENTS, TORSOS))
# Parts that no agent has by default.
EXTRAS = {
    "qrdqn": {"risk": "cvar", "target": "polyak"},
    "c51": {"risk": "wang"},
    "recurrent_ppo": {"novelty": "hash", "entropy": "tuned", "prediction_weight": 1},
}


def lowered(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()


def lowered_update(agent, spec):
    learner = agent.build(spec, run_steps=100)
    if isinstance(learner, agents.RolloutLearner):
        steps = Ring.shapes(spec, (3, 4)).steps
        batch = agents.Rollout(steps, learner.initial_memory(4), learner.initial_carry(4))
    else:
        window = Window.of(learner.window_options())
        batch = batch_shapes(spec, window, (4,), learner.initial_extras(1))

    def update(state, batch, word):
        return learner.update(state, batch, keys.key(word), 1)

    return lowered(update, jax.eval_shape(learner.init, jax.random.key(0)), batch, np.uint32(0))


def scatters(text):
    """Those that a deterministic GPU refuses, or runs one element at a time."""
    found = re.findall(r"stablehlo\.(?:select_and_)?scatter\b.*", text)
    return [line for line in found if "unique_indices = true" not in line]


def test_a_cpu_does_not_draw_an_images_shift_again_for_each_pixel():
    def shifted(images, word):
        return agents.RandomShift().apply(images, keys.key(word))

    compiled = device.jit(shifted).lower(np.ones((3, 7, 7, 2), np.float32), np.uint32(0)).compile()
    fusions = [part for part in compiled.as_text().split("\n\n") if part.startswith("%fused")]
    drawing = [fusion for fusion in fusions if " xor(" in fusion]
    assert drawing and not any("[3,7,7,2]" in fusion for fusion in drawing)


def test_the_search_finds_both_kinds_of_scatter():
    def pooled(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2,), (1,), "VALID").sum()

    assert scatters(lowered(jax.grad(pooled), np.ones(3)))
    assert scatters(lowered(lambda x: jnp.bincount(x, length=2), np.arange(3)))
    assert not scatters(lowered(lambda x: x.at[1].set(0), np.ones(3)))


# Between them, these agents have every kind of learner, and most parts.
MAIN_AGENTS = {"bc", "bootdqn", "btr", "pqn", "r2d2", "rainbow", "recurrent_ppo"}
ON_VECTORS = [(name, None) if name in MAIN_AGENTS else exhaustive(name, None) for name in AGENTS]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "torso"), [*ON_VECTORS, *PAIRS])
def test_the_update_lowers_for_cuda_and_tpu(name, torso):
    kind = agents.Agent.choices[name]
    if torso:
        parts = {"torso": Impala(channels=[2]) if torso == "impala" else torso}
        parts |= {"augment": "shift"} if issubclass(kind, agents.ValueAgent) else {}
        text = lowered_update(kind(**parts), IMAGES)
    else:
        text = lowered_update(kind(**EXTRAS.get(name, {})), vector_spec(masked=True))
    assert scatters(text) == []
    assert ("convolution" in text) == (torso not in (None, "mlp"))
    assert "complex" not in text  # The CPU's form of the quantile loss.
