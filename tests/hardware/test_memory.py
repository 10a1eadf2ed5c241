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


def test_a_version_1_container_that_sees_only_its_own_group(tmp_path):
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
def test_a_short_trial_needs_no_room_for_a_replay_that_it_will_not_fill(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    huge = {"agent.replay.capacity_steps": 10**12, "schedule_steps": 400}
    train("run", huge, steps=200)
    extended, plain = train("run", huge), train("plain")
    assert_identical(outcome(extended)["weights"], outcome(plain)["weights"])
    with pytest.raises(UserError, match=r"Lower --agent\.replay\.capacity_steps"):
        train("long", huge, steps=2 * 10**9)
