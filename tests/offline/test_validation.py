"""An offline run that chooses its own penalty and number of updates."""

import signal
from pathlib import Path

import numpy as np
import pytest

import bellmax
from bellmax.offline import validation
from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Question
from tests.helpers import assert_identical, contents, outcome
from tests.offline.evaluation import shop

pytestmark = pytest.mark.slow

SMALL = {"agent.torso.sizes": 16, "agent.optimizer.learning_rate": 0.01, "log_steps": "20%"}


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("bellmax.presets.offline._FEWEST_UPDATES", 400)
    monkeypatch.setattr(validation, "_MOST_EXTRA_UPDATES", 400)
    monkeypatch.setattr(validation, "_ONE_STEP_ALPHAS", (50.0,))


def learn(data, out="run", **options):
    return bellmax.train("cql", data=data, out=out, settings=SMALL, progress=False, **options)


def test_validation_chooses_a_small_penalty_for_a_poor_logging_policy_and_is_reproducible(
    cli, caplog
):
    """The logs mail nearly everyone, so a strong penalty keeps the policy from calling the old."""
    table = shop.rows(12_000)
    data = shop.load(table[(table["offer"] == "mail") | (table.index % 5 == 0)])
    run = learn(data)
    assert [bellmax.load(run).act({"age": age}) for age in (30, 70)] == ["mail", "call"]
    assert run.settings["agent.regularizer.alpha"] < 1 and run.settings["validation"] == 0.15
    assert not Path("run/validation").exists()
    before = contents("run/checkpoints")
    learn(data)
    assert contents("run/checkpoints") == before and "keeps the settings" not in caplog.text
    assert cli("train", "--flagfile=run/flags.txt", "--out=again")[0] == 0
    assert_identical(outcome("again")["weights"], outcome(run)["weights"])


@pytest.mark.exhaustive
def test_with_uninformative_features_the_policy_is_the_best_single_action():
    table = shop.rows()
    noise = np.random.default_rng(0).normal(size=len(table))
    run = learn(shop.load(table.assign(bought=0.3 * (table["offer"] == "mail") + noise)))
    assert set(bellmax.load(run).predict({"age": np.arange(20, 80)}).actions) == {"mail"}
    assert run.settings["agent.optimizer.weight_decay"] > 1


def test_an_earlier_checkpoint_that_scores_best_is_the_one_kept_after_an_interruption(monkeypatch):
    scored, chooser = {}, validation.chooser

    def note_weights(policy, *rest):
        scored[policy._header["updates"]] = policy.weights.params
        if len(scored) == 3 and not Path("stopped").exists():
            Path("stopped").touch()
            signal.raise_signal(signal.SIGTERM)
        scored["latest"] = policy._header["updates"]
        return chooser(policy, *rest)

    def best_at_160(*_):
        return 1.0 * (scored.pop("latest") == 160), np.zeros(1)

    monkeypatch.setattr(validation, "chooser", note_weights)
    monkeypatch.setattr(validation.Estimator, "rough_estimate", best_at_160)
    data, given = shop.load(), {"agent.regularizer.alpha": 1, "agent.optimizer.weight_decay": 0}
    options = {"data": data, "out": "run", "settings": SMALL | given, "progress": False}
    with pytest.raises(bellmax.Interrupted, match=r"--out=run\.$"):
        bellmax.train("cql", **options)
    run = bellmax.train("cql", **options)
    assert (run.summary["updates"], run.settings["agent.regularizer.alpha"]) == (160, 1)
    assert_identical(bellmax.load(run).weights.params, scored[160])


def test_the_episodes_that_validate_are_neither_learned_from_nor_held_out():
    data = shop.load()
    parts = bellmax.configure(agent="cql", data=data, validation=0.15).split(data)
    starts = np.concatenate([part.index["start"] for part in parts])
    assert [len(part) for part in parts] == [1_360, 240, 400] and len(set(starts)) == 2_000
    assert (parts[2].index == data.split(0.2)[1].index).all()


def test_one_seeds_failure_does_not_stop_the_others(monkeypatch):
    def fail_on_seed_0(config, *_):
        if config.seed == 0:
            raise bellmax.RunError("The loss diverged.")

    monkeypatch.setattr(validation, "choose", fail_on_seed_0)
    with pytest.raises(bellmax.RunError, match=r"^Seed 0: The loss diverged\.$"):
        learn(shop.load(), seeds=[0, 1])
    assert bellmax.Run("run/seed-1").summary["status"] == "finished"


def in_episodes(length, episodes, decimals=3):
    table = shop.rows(length * episodes).round({"Age": decimals})
    return shop.load(table.assign(id=table.index // length), episode="id")


@pytest.mark.parametrize(
    ("length", "episodes", "settings", "members"),
    [
        (2, 240, {}, 4),  # 80% are for training, and 15% of those are 29.
        (2, 250, {}, None),  # Here they are 30.
        (1, 240, {}, None),
        (2, 240, {"validation": 0}, None),
        (2, 240, {"agent": "bcq"}, None),
    ],
)
def test_cql_gets_an_ensemble_if_multi_step_logs_are_too_few_to_validate(
    length, episodes, settings, members
):
    given = {"agent": "cql", "data": in_episodes(length, episodes)} | settings
    ensemble = bellmax.configure(settings=given).agent.ensemble
    assert (ensemble and ensemble.members) == members


@pytest.mark.parametrize(
    ("length", "decimals", "needed"),
    [(4, 3, 4), (4, -1, 1.65), (1, 3, 1.65)],
    ids=["long and continuous", "long and tabular", "one step"],
)
def test_a_later_trial_must_lead_by_enough_standard_errors(length, decimals, needed):
    episodes = in_episodes(length, 100, decimals=decimals).episodes
    estimator = Estimator(episodes, Question.of(episodes, 0.99, None))
    first = validation._Score(1.0, np.array([0.3, 0.0]), trial=0, updates=1)
    for lead, winner in ((needed - 0.01, 0), (needed + 0.01, 1)):
        # The standard error of the difference is 0.5.
        later = validation._Score(1 + 0.5 * lead, np.array([0.0, 0.4]), trial=1, updates=1)
        assert validation._best([first, later], estimator).trial == winner
