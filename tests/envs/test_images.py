import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import envs
from bellmax.datasets import Bridge
from bellmax.envs.images import describe_reading
from bellmax.envs.spaces import spec_of
from bellmax.networks import unpack
from bellmax.training.host.sources import replay as sources
from tests import tasks
from tests.envs.scripted import TWO, scripted
from tests.helpers import TINY, assert_identical, flags, outcome, train

TABLE = spaces.Box(0, 1, (30, 16))
CAMERA = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), speed=spaces.Box(-1, 1, (3,)))


def imported(space, **options):
    space.seed(0)
    logs = {
        "observations": np.stack([space.sample() for _ in range(4)]),
        "actions": np.arange(4) % 2,
        "rewards": np.ones(4),
        "terminals": np.ones(4, bool),
    }
    return bellmax.import_data(logs, out="data", **options).spec


@pytest.mark.parametrize(
    ("space", "is_image"),
    [
        (spaces.Box(0, 255, (84, 84), np.uint8), True),
        (spaces.Box(0, 255, (4, 32, 32, 3), np.uint8), True),
        (spaces.Box(0, 255, (4, 3, 32, 32), np.uint8), True),
        (spaces.Box(0, 1, (28, 28)), True),
        (spaces.Box(0, 1, (10, 10, 4), bool), True),
        (TABLE, False),
        (spaces.Box(0, 1, (50, 20)), False),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), False),
        (spaces.Box(-50, 50, (32, 32, 3)), False),
    ],
    ids=str,
)
def test_environments_and_imports_agree_on_what_is_an_image(space, is_image):
    assert spec_of(space, TWO).has_images == imported(space).has_images == is_image


def test_pictures_flag_overrides_image_detection():
    both = spaces.Dict(table=TABLE, image=CAMERA["image"])
    readings = [describe_reading(spec_of(both, TWO, pictures=x)) for x in (False, ("obs.table",))]
    assert readings == [
        "obs.image [16, 16, 3] as plain numbers, obs.table [30, 16] as plain numbers",
        "obs.image [16, 16, 3] as plain numbers, obs.table [30, 16] as an image",
    ]
    assert imported(TABLE, pictures=True).has_images
    with pytest.raises(bellmax.UserError, match=r"Choose from obs\.image, obs\.table"):
        spec_of(both, TWO, pictures=("table",))
    with pytest.raises(bellmax.UserError, match="--pictures cannot apply"):
        bellmax.configure(agent="dqn", env="CartPole-v1", pictures=True)


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_stack_of_colour_frames_becomes_channels(channels_first):
    frames = np.random.default_rng(0).integers(256, size=(2, 16, 20, 3), dtype=np.uint8)
    obs = frames.transpose(0, 3, 1, 2) if channels_first else frames
    spec = spec_of(spaces.Box(0, 255, obs.shape, np.uint8), TWO)
    (image,), _ = unpack(spec, spec.pack(obs)[None])
    np.testing.assert_allclose(image[0], np.concatenate(frames, axis=-1) / 255, 1e-6)


def test_a_policy_gets_an_array_in_the_form_that_it_was_trained_on():
    image, numbers = (spec_of(CAMERA, TWO, pictures=choice) for choice in (True, False))
    obs = CAMERA.sample()
    for source, target in ((image, numbers), (numbers, image)):
        assert (Bridge(source, target, "env").obs(source.pack(obs)[None]) == target.pack(obs)).all()


def test_env_that_cannot_render_shows_its_observation_with_a_hue_per_channel():
    board = np.zeros((10, 10, 4), bool)
    board[0, range(4), range(4)] = True
    with envs.Task(scripted(spaces.Box(0, 1, board.shape, bool), obs=board)).open() as group:
        image = group.render()
    assert image.shape == (10, 10, 3) and not image[1:].any()
    assert len({tuple(pixel) for pixel in image[0, :4]}) == 4


def camera():
    return tasks.Spaces(CAMERA)


@pytest.mark.slow
def test_image_field_is_reported_and_its_export_acts(cli):
    settings = TINY | {"env": f"{__name__}:camera", "steps": 60, "out": "run"}
    status, _, err = cli("train", *flags(settings))
    assert status == 0 and "Reading obs.image [16, 16, 3] as an image" in err
    bellmax.export("run", out="policy")
    obs = CAMERA.sample()
    assert bellmax.load("policy").act(obs) == bellmax.load("run").act(obs)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_short_run_reserves_only_its_own_steps_and_can_be_extended(monkeypatch):
    expected = outcome(train("roomy", schedule_steps=400, log_steps=200).path)
    config = bellmax.configure(settings=TINY | {"agent.replay.capacity_steps": 10**12})
    with bellmax.training.HostLoop(config) as loop:
        loop.advance(100)
        assert len(loop.replay) == 100
    monkeypatch.setattr(sources, "available_bytes", lambda: 0)
    train("tight", steps=200, schedule_steps=400, log_steps=200)
    extended = train("tight", schedule_steps=400, log_steps=200)
    assert_identical(outcome(extended.path)["weights"], expected["weights"])
