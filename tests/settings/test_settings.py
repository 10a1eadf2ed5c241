import dataclasses
import json

import pytest

import bellmax
from bellmax import UserError, agents
from bellmax.presets import PRESETS
from bellmax.settings import Part, Settings, flatten, override, setting
from bellmax.settings.tree import walk, with_former_values
from bellmax.settings.values import to_text
from bellmax.training import Config
from tests.helpers import ROOT


def configure(**settings):
    return bellmax.configure(agent="iqn", env="CartPole-v1", settings=settings)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "1e6", 1_000_000),
        ("steps", "1_000_000", 1_000_000),
        ("steps", "2.5e3", 2500),
        ("seed", "9007199254740993", 9007199254740993),
        ("log_steps", "2.5%", "2.5%"),
        ("agent.gamma", "1", 1.0),
        ("agent.double", "FALSE", False),
        ("agent.torso.sizes", "32,1e2", [32, 100]),
        ("agent.torso.sizes", "[8, 8]", [8, 8]),
        ("agent.torso.sizes", "", []),
        ("agent.reward_clip", "None", None),
        ("agent.explore.floor", "0.1,0.2", [0.1, 0.2]),
        ("agent.explore.floor", "sampled", "sampled"),
        ("env_args", '{"a": [1]}', {"a": [1]}),
    ],
)
def test_values_are_read_from_text(name, text, value):
    found = flatten(configure(**{name: text}))[name]
    assert found == value and isinstance(found, type(value))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", "1.5", "--steps must be a whole number"),
        ("steps", True, "--steps must be a whole number"),
        ("steps", "1e999999999", "--steps must be a whole number"),
        ("steps", "1,000", "--steps must be a whole number"),
        ("steps", None, "needs a budget"),
        ("epsilon", 2, "--epsilon must be at least 0 and at most 1"),
        ("agent.gamma", "nan", "--agent.gamma must be a number"),
        ("agent.gamma", 1.01, "--agent.gamma must be at least 0 and at most 1, not 1.01"),
        ("agent.torso.sizes", "8,0", "--agent.torso.sizes must be at least 1"),
        ("agent.torso.activation", "rleu", "relu or elu"),
        ("agent.risk", "cvra", "Did you mean cvar"),
        ("agent.risk", "json:loads", "subclass of Risk"),
        ("agent.risk", "nowhere:Thing", "Cannot import nowhere"),
        ("agent.gama", 1, "Did you mean --agent.gamma"),
        ("learning_rate", 1, "Did you mean --agent.optimizer.learning_rate"),
        ("agent.backup.omega", 1, "not used with --agent.backup=greedy.*--agent.backup=mellowmax"),
        ("agent.regularizer.alpha", 1, "--agent.regularizer=cql"),
        ("preset", "dqn/cartpole", "is for dqn, not iqn"),
        ("preset", "iqn/cartpol", "Did you mean iqn/cartpole"),
    ],
)
def test_bad_settings_are_explained(name, value, message):
    with pytest.raises(UserError, match=message):
        configure(**{name: value})


def test_a_constant_epsilon_does_not_silently_drop_a_schedule():
    with pytest.raises(UserError, match="takes the place"):
        configure(**{"epsilon": 0.1, "agent.explore.schedule": "reciprocal"})


def test_flags_beat_the_preset_which_beats_the_class():
    preset = PRESETS["iqn/cartpole"].settings
    assert configure().agent.n_step == preset["agent.n_step"] != agents.IQN().n_step
    assert configure(**{"agent.n_step": 77}).agent.n_step == 77


def test_a_preset_carries_its_agent_and_budget():
    config = bellmax.configure(preset="qrdqn/atari", env="ALE/Pong-v5")
    assert (type(config.agent), config.steps) == (agents.QRDQN, 50_000_000)


def test_agent_object_keeps_all_its_values():
    agent = agents.IQN(gamma=0.5)
    config = configure(agent=agent)
    assert (config.agent, config.steps) == (agent, configure().steps)


def test_a_subclass_keeps_its_own_defaults_and_its_parents_preset():
    class Patient(agents.IQN):
        n_step: int = 42

    assert flatten(configure(agent=Patient).agent) == flatten(configure().agent) | {"n_step": 42}


def test_changing_a_part_keeps_what_both_have_in_common():
    agent = agents.DQN(optimizer=agents.Adam(learning_rate=0.5, eps=0.25))
    assert override(agent, {"optimizer": "rmsprop"}).optimizer == agents.RMSProp(learning_rate=0.5)
    assert override(agent, {"optimizer": "adam"}) == agent


def test_settings_are_frozen_even_under_a_users_own_decorator():
    @dataclasses.dataclass(frozen=True)
    class Mine(agents.Greedy):
        size: int = 1

    assert Mine(size="1e3").size == 1000
    with pytest.raises(dataclasses.FrozenInstanceError):
        Mine().size = 2


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_survives_json_and_flags(name):
    env = PRESETS[name].env or ("ALE/Pong-v5" if PRESETS[name].atari else "CartPole-v1")
    data = ROOT / "tests/data/dataset-format-1" if PRESETS[name].offline else None
    config = bellmax.configure(preset=name, env=env, data=data)
    flat = json.loads(json.dumps(flatten(config)))
    assert Config.from_flat(flat) == config
    assert bellmax.configure(settings={k: to_text(v) for k, v in flat.items()}) == config


def test_every_setting_of_every_part_has_help():
    config = configure()

    def check(changes, below):
        for entry in walk(config, changes):
            assert entry.field.metadata["help"], entry.name
            if entry.field.family and entry.name.rpartition(".")[0] == below:
                for name, cls in entry.field.family.choices.items():
                    if cls.__module__.startswith("bellmax."):
                        check(changes | {entry.name: name}, entry.name)

    check({}, "")


class Gadget(Part):
    width: int = setting(1, "A width.")
    rate: float = setting(0.5, "A rate.", role="hyperparameter", formerly=0.1)


class Small(Gadget, name="small"):
    pass


class Machine(Settings):
    gadget: Gadget | None = setting(None, "A gadget.", role="network")


def test_settings_of_a_part_take_its_role_unless_they_declare_one():
    roles = {entry.name: entry.field.role for entry in walk(Machine(gadget="small"))}
    assert roles == {
        "gadget": "network",
        "gadget.width": "network",
        "gadget.rate": "hyperparameter",
    }


def test_older_records_are_completed_with_former_values():
    assert with_former_values(Machine, {}) == {"gadget": None}
    completed = with_former_values(Machine, {"gadget": "small"})
    assert completed == {"gadget": "small", "gadget.width": 1, "gadget.rate": 0.1}
    assert with_former_values(Machine, {"gadget": "absent:Gadget"})["gadget.rate"] == 0.1


def test_a_named_agent_without_presets_inherits_those_of_its_base_class(monkeypatch):
    monkeypatch.setattr(agents.Agent, "choices", dict(agents.Agent.choices))

    class Heir(agents.IQN, name="heir"):
        head: agents.Head = agents.Quantile(num_quantiles=3)

    heir, base = configure(agent="heir"), configure()
    assert heir == dataclasses.replace(base, agent=heir.agent) == configure(agent=Heir)
    assert (heir.agent.n_step, heir.agent.head) == (base.agent.n_step, Heir.head)
    assert configure(agent="heir", preset="iqn/cartpole") == heir


def test_rules_leave_a_part_that_was_given_as_an_object_alone():
    given = {"agent": "cql", "data": ROOT / "tests/data/dataset-format-1"}
    penalty = agents.Conservative(alpha=2)
    config = bellmax.configure(settings=given | {"agent.regularizer": penalty})
    assert config.agent.regularizer == penalty
