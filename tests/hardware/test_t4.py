"""XLA's real GPU compiler builds every agent's programs for Colab's T4, with no device.

These tests need JAX's CUDA plug-in, which `make colab` installs. The loops are built as they would
be on a GPU, up to the point where they would allocate the agent's state.
"""

import importlib.util
import math
import re
import types

import jax
import jax.experimental.topologies
import numpy as np
import pytest

import bellmax
from bellmax import agents
from bellmax.hardware import device, keys
from bellmax.training import CompiledLoop, HostLoop, OfflineLoop
from bellmax.training.compiled.shard import Shard
from bellmax.training.host.updater import Updater

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache"),
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="no CUDA plug-in"),
]

# XLA's description of the GPU, with the figures of NVIDIA's data sheet.
T4 = """
gpu_device_info {
  cuda_compute_capability { major: 7 minor: 5 }
  core_count: 40 fpus_per_core: 64 clock_rate_ghz: 1.59
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1024
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 65536 shared_memory_per_core: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 15828320256 memory_bandwidth: 320064000000 l2_cache_size: 4194304
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 patch: 0 }
device_description_str: "Tesla T4"
"""
T4_BYTES = 15_828_320_256
AGENTS = [name for name, cls in agents.Agent.choices.items() if "bellmax." in cls.__module__]
LARGE_BYTES = 1 << 22


class AllocationReached(Exception):
    pass


@pytest.fixture(scope="module")
def on_t4():
    topology = jax.experimental.topologies.get_topology_desc(
        "t4", "cuda", target_config=T4, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


@pytest.fixture
def compile_loop(on_t4, monkeypatch):
    """Gives a loop's programs as compiled for the T4, and the bytes that it expects to need."""
    programs, estimates, real_jit = [], [], jax.jit

    def jit(function, **options):
        if "xla_gpu_deterministic_ops" not in options.get("compiler_options", {}):
            return real_jit(function, **options)
        jitted = real_jit(function, **options)

        def lower(*arguments):
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_t4), arguments
            )
            programs.append(compiled := jitted.lower(*shapes).compile())
            return types.SimpleNamespace(compile=lambda: compiled)

        return types.SimpleNamespace(lower=lower, eval_shape=real_jit(function).eval_shape)

    def stop(_):
        raise AllocationReached

    def build(kind, seeds=None, **settings):
        config = bellmax.configure(settings=settings)
        monkeypatch.setattr(jax, "jit", jit)
        monkeypatch.setattr(device, "platform", lambda: "gpu")
        monkeypatch.setattr(device, "spread", lambda: [device.current()])
        monkeypatch.setattr(
            device, "require_memory", lambda needs, *_, **__: estimates.append(needs)
        )
        monkeypatch.setattr(Updater, "start", stop)
        monkeypatch.setattr(Shard, "start", stop)
        with pytest.raises(AllocationReached):
            kind.together(config, seeds) if seeds else kind(config)
        return programs, sum(estimates[-1].values())

    return build


def assert_fits_and_donates(programs, estimate):
    for program in programs:
        usage = program.memory_analysis()
        fresh_outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
        assert usage.argument_size_in_bytes + fresh_outputs + usage.temp_size_in_bytes <= estimate
    assert estimate < T4_BYTES
    donated = [x for x in jax.tree.leaves(programs[0].args_info) if x.donated]
    donated_bytes = sum(x._aval.size * x.dtype.itemsize for x in donated)
    assert 0 < donated_bytes <= programs[0].memory_analysis().alias_size_in_bytes


def assert_never_copies_the_largest_buffer(program):
    largest = max((x._aval for x in jax.tree.leaves(program.args_info)), key=lambda x: x.size)
    assert largest.size * largest.dtype.itemsize > LARGE_BYTES
    shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", program.as_text())
    assert all(math.prod(map(int, shape.split(","))) < largest.size for shape in shapes)


def loops_of_unknown_length(program):
    loops = [line for line in program.as_text().splitlines() if " while(" in line]
    assert loops
    return [line for line in loops if "known_trip_count" not in line]


@pytest.mark.parametrize("agent", AGENTS)
def test_each_agents_update_and_acting_step_compile_in_deterministic_mode(compile_loop, agent):
    if agents.Agent.choices[agent].needs_data:
        data = bellmax.collect(env="CartPole-v1", episodes=5, out="data", progress=False)
        programs, estimate = compile_loop(OfflineLoop, agent=agent, data=data)
        learner = agents.Agent.choices[agent]().build(data.spec, run_steps=100)
        weights = jax.eval_shape(learner.init, jax.random.key(0)).weights
        act = device.jit(lambda weights, obs, word: learner.act(weights, obs, keys.key(word)))
        act.lower(weights, np.zeros((1, 4), np.float32), np.uint32(0))
    else:
        programs, estimate = compile_loop(HostLoop, agent=agent, env="CartPole-v1")
    assert len(programs) == 2
    assert_fits_and_donates(programs, estimate)


@pytest.mark.parametrize("preset", ["dqn/atari", "rainbow/atari", "btr/atari", "pqn/atari"])
def test_atari_frames_are_donated_and_never_copied(compile_loop, preset):
    programs, estimate = compile_loop(
        HostLoop, preset=preset, env="ALE/Pong-v5", steps=200_000, frame_store="device"
    )
    assert_fits_and_donates(programs, estimate)
    assert_never_copies_the_largest_buffer(programs[-1])


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "dqn", "num_envs": 1, "agent.replay.capacity_steps": 1_000_000},
        {
            "agent": "rainbow",
            "num_envs": 4,
            "agent.replay.capacity_steps": 1_000_000,
            "seeds": [0, 1],
        },
        {"agent": "pqn", "env": "MinAtar/Breakout-v1"},
        {"agent": "recurrent_ppo"},
    ],
    ids=lambda settings: settings["agent"],
)
def test_the_compiled_loops_steady_state_has_fixed_trip_counts(compile_loop, settings):
    settings = {"env": "CartPole-v1", "loop": "compiled"} | settings
    (general, steady), estimate = compile_loop(CompiledLoop, **settings)
    assert loops_of_unknown_length(general)
    assert loops_of_unknown_length(steady) == []
    for program in (general, steady):
        assert_fits_and_donates([program], estimate)
        if "agent.replay.capacity_steps" in settings:
            assert_never_copies_the_largest_buffer(program)
