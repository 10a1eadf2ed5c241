"""Records a video of an evaluation's first episode."""

import contextlib
import io
import itertools
import logging
import os
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from bellmax.envs import Envs
from bellmax.errors import RunError, UserError
from bellmax.policies.distribution_plot import LEVELS, DistributionPlot
from bellmax.policies.policy import Policy
from bellmax.settings import dependencies
from bellmax.spaces.steps import Transition
from bellmax.storage import files

_SHORTEST_SIDE = 320  # Smaller images are enlarged by an integer factor.
_GIF_PIXELS = 500_000_000  # Pillow holds all of a GIF's frames in memory.

_log = logging.getLogger("bellmax")


class VideoRecorder:
    """Records the first environment until its episode ends.

    Args:
      path: a `.gif` or `.mp4` file.
      distributions: whether to draw each action's return distribution beside the image.
    """

    def __init__(
        self, path: str | os.PathLike[str], policy: Policy, *, distributions: bool
    ) -> None:
        self.path, self.score = Path(path).expanduser(), 0.0
        self._policy, self._distributions = policy, distributions
        self._images: list[bytes] = []
        self._decisions: list[tuple[np.ndarray, int]] = []  # Each step's quantiles and action.
        self._ended = False
        if self.path.suffix.lower() not in (".gif", ".mp4") or self.path.is_dir():
            raise UserError("--video takes a file name that ends in .gif or .mp4.")
        if self.path.suffix.lower() == ".mp4":
            dependencies.require(
                "imageio_ffmpeg", extra="video", needed_by="An .mp4, unlike a .gif,"
            )
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path.parent}: {error.strerror}. Use another --video."
            ) from error

    def add_frame(
        self,
        envs: Envs,
        obs: np.ndarray,
        memory: np.ndarray | None,
        actions: np.ndarray,
        order: np.ndarray,
    ) -> None:
        """Renders a frame before a step.

        Args:
          envs: the environments.
          obs: what the policy saw, [E, ...].
          memory: its memory before that, [E, M], or None.
          actions: the indices that it chose, [E].
          order: the environment's index of each of the policy's actions, [A].
        """
        if self._ended:
            return
        image = np.ascontiguousarray(envs.render(), np.uint8)
        if not self._images:
            self._shape, self._rate = image.shape, envs.steps_per_second
            self._names = [envs.action_name(index) for index in order]
        self._images.append(zlib.compress(image.tobytes(), 1))
        if self._distributions:
            memory = None if memory is None else memory[:1]
            quantiles = self._policy.predict_packed(obs[:1], memory=memory, levels=LEVELS).quantiles
            assert quantiles is not None
            self._decisions.append((quantiles[0], int(actions[0])))

    def add_reward(self, step: Transition) -> None:
        """Adds the reward of the step that followed `add_frame` to `score`."""
        if not self._ended:
            self.score += float(step.reward[0])
            self._ended = bool(step.done[0])

    def save(self) -> None:
        """Encodes the frames, and writes the file."""
        encode = self._mp4 if self.path.suffix.lower() == ".mp4" else self._gif
        files.replace(self.path, encode(self._frames()))

    def _frames(self) -> Iterator[Image.Image]:
        height, width, _ = self._shape
        zoom = -(-_SHORTEST_SIDE // min(height, width))
        height, width = zoom * height, zoom * width
        quantiles = [quantiles for quantiles, _ in self._decisions]
        plot = DistributionPlot(self._names, quantiles, height) if quantiles else None
        size = (width + plot.width, plot.height) if plot else (width, height)
        for time, data in enumerate(self._images):
            image = Image.frombytes("RGB", self._shape[1::-1], zlib.decompress(data))
            frame = Image.new("RGB", (size[0] + size[0] % 2, size[1] + size[1] % 2), "white")
            frame.paste(image.resize((width, height), Image.Resampling.NEAREST))
            if plot:
                frame.paste(plot.draw(*self._decisions[time]), (width, 0))
            yield frame

    def _gif(self, frames: Iterator[Image.Image]) -> bytes:
        kept: list[Image.Image] = []
        for frame in frames:
            if len(kept) * frame.width * frame.height > _GIF_PIXELS:
                _log.warning("The GIF ends after %d steps. Use an .mp4 for them all.", len(kept))
                break
            kept.append(frame.quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE))
        buffer, duration = io.BytesIO(), max(20, round(1000 / self._rate))
        kept[0].save(
            buffer, "gif", save_all=True, append_images=kept[1:], duration=duration, loop=0
        )
        return buffer.getvalue()

    def _mp4(self, frames: Iterator[Image.Image]) -> bytes:
        import imageio_ffmpeg

        first = next(frames)
        raw = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {self._rate} -i -"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "video.mp4")
            command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *raw.split()]
            command += ["-pix_fmt", "yuv420p", str(path)]
            # The package's own writer forks this process, which JAX's threads make unsafe.
            with (
                contextlib.suppress(BrokenPipeError),
                subprocess.Popen(command, stdin=subprocess.PIPE) as encoder,
            ):
                assert encoder.stdin
                for frame in itertools.chain([first], frames):
                    encoder.stdin.write(frame.tobytes())
            if encoder.returncode:
                raise RunError(f"FFmpeg could not encode {self.path}. Try a .gif.")
            return path.read_bytes()
