import json

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

import bellmax
from bellmax.policies.distribution_plot import LEVELS, DistributionPlot
from tests.helpers import train


class Lamp(gymnasium.Env):
    """Five steps, in each of which the image gets brighter."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = gymnasium.spaces.Box(-9, 9, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(4, np.float32), 2.0, self.time == 5, False, {}

    def render(self):
        return np.full((41, 65, 3), 50 * self.time, np.uint8)


def unlit():
    return Lamp()


@pytest.mark.slow
def test_a_video_holds_the_first_episode_and_changes_no_score(cli):
    run = train(agent="qrdqn", steps=60)
    lamp = {"settings": {"env": Lamp}, "episodes": 2}
    result = bellmax.evaluate(run, video="clips/a.gif", **lamp)
    assert result.items() >= bellmax.evaluate(run, **lamp).items()
    assert result["video_return"] == 10
    with Image.open("clips/a.gif") as gif:
        shades = [frame.convert("L").getpixel((9, 9)) for frame in ImageSequence.Iterator(gif)]
        assert (shades, gif.info["duration"]) == ([0, 50, 100, 150, 200], 100)
    status, out, _ = cli("eval", run.path.name, "--video=b.mp4", "--distributions", "--json")
    assert status == 0
    assert next(imageio_ffmpeg.read_frames("b.mp4"))["size"] == (600 + DistributionPlot.width, 400)
    assert imageio_ffmpeg.count_frames_and_secs("b.mp4")[0] == json.loads(out)["video_return"]


def test_the_plot_puts_each_distribution_at_its_value():
    quantiles = np.tile([0.0, 10, 5], (len(LEVELS), 1))
    red, green, blue = np.asarray(
        DistributionPlot("abc", [quantiles], 300).draw(quantiles, 2), int
    ).T
    taken, others = np.nonzero(red - blue > 100), np.nonzero((blue - red > 50) & (green > 150))
    low, high = others[0].min(), others[0].max()
    assert taken[0].mean() == pytest.approx((low + high) / 2, abs=2)
    assert taken[1].min() > others[1].max()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--video=a.avi"], ".gif or .mp4"),
        (["--distributions"], "Add --video"),
        (["--video=a.gif", "--distributions"], "no return distribution"),
        (["--video=run/flags.txt/a.gif"], "Cannot write"),
        (["--video=a.gif", "--env=tests.policies.test_video:unlit"], "no images"),
    ],
)
def test_mistakes_are_explained(cli, flags, words):
    train(steps=10)
    status, _, error = cli("eval", "run", *flags)
    assert status == 2 and words in error
