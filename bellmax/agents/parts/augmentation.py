"""Data augmentation: random changes to images that should leave their action values the same."""

import abc
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.settings import Part, setting
from bellmax.spaces import limits


class Augmentation(Part):
    """A random transformation of the images in a training batch.

    It is drawn afresh for each forward pass of an update, and is never applied when acting.
    A subclass defines `apply`.
    """

    @abc.abstractmethod
    def apply(self, images: Array, key: Array) -> Array:
        """Transforms a batch of float images, [B, H, W, C], with one `key` for the batch."""

    def bind(self, key: Array) -> Callable[[list[Array]], list[Array]]:
        """Returns a function that transforms each image field of a batch with its own key."""
        return lambda images: list(map(self.apply, images, jax.random.split(key, len(images))))


class RandomShift(Augmentation, name="shift"):
    """Shifts each image by a few pixels and changes its brightness, as in DrQ.

    Each image is padded by repeating its edge, cropped to its old size at a random position, and
    multiplied by `1 + intensity * clip(z, -2, 2)` for a standard normal z. Stacked frames move
    together (Kostrikov et al., 2021, https://arxiv.org/abs/2004.13649).
    """

    pixels: int = setting(
        4, "The largest random shift, in pixels.", at_least=0, at_most=limits.LONGEST_IMAGE_SIDE
    )
    intensity: float = setting(
        0.05,
        "The standard deviation of a random brightness factor, clipped at two of them.",
        at_least=0,
        below=0.5,
    )

    def apply(self, images: Array, key: Array) -> Array:
        chex.assert_rank(images, 4)
        move_key, factor_key = jax.random.split(key)
        edge, count = (self.pixels, self.pixels), len(images)
        padded = jnp.pad(images, [(0, 0), edge, edge, (0, 0)], mode="edge")
        corners = jax.random.randint(move_key, (count, 2), 0, 2 * self.pixels + 1)
        factor = 1 + self.intensity * jax.random.normal(factor_key, (count, 1, 1, 1)).clip(-2, 2)
        # Without the barrier, XLA may draw them again for every pixel.
        corners, factor = jax.lax.optimization_barrier((corners, factor))

        def crop(image: Array, corner: Array) -> Array:
            return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

        return jax.vmap(crop)(padded, corners) * factor
