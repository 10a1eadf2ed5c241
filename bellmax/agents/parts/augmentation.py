"""Random changes to the images of a batch, which should not change their values."""

import abc

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.settings import Part, setting


class Augmentation(Part):
    """Applied to both observations of each step in an update, and never when acting."""

    @abc.abstractmethod
    def apply(self, images: Array, key: Array) -> Array:
        """[B, H, W, C] from the same."""


class RandomShift(Augmentation, name="shift"):
    """Moves each image by a few pixels and changes its brightness (Kostrikov et al., 2021, DrQ)."""

    pixels: int = setting(4, "The largest move. The edge is repeated into the gap.", at_least=0)
    intensity: float = setting(
        0.05, "The spread of a factor on all pixels, cut at twice this.", at_least=0, below=0.5
    )

    def apply(self, images: Array, key: Array) -> Array:
        chex.assert_rank(images, 4)
        move_key, factor_key = jax.random.split(key)
        edge, count = (self.pixels, self.pixels), len(images)
        padded = jnp.pad(images, [(0, 0), edge, edge, (0, 0)], mode="edge")
        corners = jax.random.randint(move_key, (count, 2), 0, 2 * self.pixels + 1)

        def crop(image: Array, corner: Array) -> Array:
            return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

        factor = 1 + self.intensity * jax.random.normal(factor_key, (count, 1, 1, 1)).clip(-2, 2)
        return jax.vmap(crop)(padded, corners) * factor
