import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from bellmax import UserError, envs
from bellmax.hardware import memory
from tests import tasks
from tests.helpers import assert_identical, outcome, train


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_limit_on_a_parent_group_counts_and_its_cache_does_not(tmp_path):
    write(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "700\n",
            "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
        },
    )
    assert list(memory.container_room(tmp_path)) == [500]


def test_cgroup_v1_limit_is_read_inside_a_container(tmp_path):
    write(
        tmp_path,
        {
            "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "300\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
        },
    )
    assert list(memory.container_room(tmp_path)) == [800]


@pytest.mark.parametrize(("processes", "flag"), [(0, "--num_envs"), (100, "--processes")])
def test_too_many_workers_are_refused_after_trying_a_few(monkeypatch, processes, flag):
    def heavy():
        env = tasks.chain()
        env.ballast = np.ones(40_000_000, np.uint8)
        return env

    monkeypatch.setattr(memory, "container_room", lambda: [500_000_000])
    with pytest.raises(UserError, match=f"Lower {flag}"):
        envs.make(heavy, num_envs=100, processes=processes)


@pytest.mark.slow
def test_short_run_needs_no_memory_for_an_unfilled_replay_buffer(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    huge = {"agent.replay.capacity_steps": 10**12, "schedule_steps": 400}
    train("run", huge, steps=200)
    extended, plain = train("run", huge), train("plain")
    assert_identical(outcome(extended)["weights"], outcome(plain)["weights"])
    with pytest.raises(UserError, match=r"Lower --agent\.replay\.capacity_steps"):
        train("long", huge, steps=2 * 10**9)


_FAULTS = """
import resource
import jax, jax.numpy as jnp
from bellmax.hardware import device

def count_faults():
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        run(rows).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

device.prepare()
rows = jnp.ones(12_000_000)
run = jax.jit(lambda x: jnp.cumsum(x.reshape(2, -1) + 1, axis=0)[:, ::1000]).lower(rows).compile()
print(count_faults(), device.prepare_scratch(run), count_faults())
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not ("glibc", "2.35") <= platform.libc_ver() < ("glibc", "3"), reason="It takes a new glibc."
)
def test_large_temporaries_are_not_mapped_afresh_for_each_call():
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", _FAULTS], env=variables)
    plain, size, prepared = map(int, output.split())
    assert size > 2**25 and prepared < plain / 10
