"""A run that has gone wrong in a known way says so, and a healthy one gets no warning."""

import flax.linen as nn
import pytest

from tests import tasks
from tests.helpers import TINY, train

pytestmark = pytest.mark.slow


class Dead(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.relu(nn.Dense(4)(obs) - 100)


def unpaid():
    return tasks.Table([[[(1, 0)]] * 2, [[(0, 0)]] * 2], limit=10)


def always_late():
    return tasks.Table([[[(1, -1)]] * 2, [[(0, -1)]] * 2], limit=10)


def warnings_of(caplog, changes):
    train(changes={"steps": 2_000} | changes)
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": unpaid}, "No reward was ever seen"),
        ({"env": always_late}, "The return was always -10"),
        ({"agent": "c51", "agent.head.high": 5}, "Widen --agent.head.low and --agent.head.high"),
        # Without hidden layers, nothing can die of such a rate first.
        ({"agent.optimizer.learning_rate": 1e6, "agent.torso.sizes": []}, "values have diverged"),
    ],
)
def test_known_problem_gets_a_warning(caplog, changes, words):
    assert any(words in warning for warning in warnings_of(caplog, changes))


def test_dead_network_gets_a_warning(caplog, monkeypatch):
    monkeypatch.delitem(TINY, "agent.torso.sizes")
    (warning,) = warnings_of(caplog, {"agent.torso": Dead, "loop": "compiled"})
    assert warning.startswith("The network is dead")


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"agent": "c51", "env": tasks.chain}, marks=pytest.mark.exhaustive)],
)
def test_healthy_run_gets_no_warning(caplog, changes):
    assert warnings_of(caplog, changes) == []
