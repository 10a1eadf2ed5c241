"""Torsos: the layers between an observation and an agent's outputs."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bellmax.errors import UserError
from bellmax.networks.convolution import convolve
from bellmax.settings import Part, setting

# Uniform within 1 / sqrt(fan-in), the scale that DQN's published settings were tuned with.
kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

# Each layer's channels, kernel size and stride.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 6, 3), (32, 4, 2))
_GRID = ((16, 3, 1),)


class Torso(Part):
    """Convolutions on each image, then dense layers on the result and all other features.

    The methods run inside a Flax module, so they create layers inline. A torso of your own
    overrides `convolve`, or `encode` for full control.
    """

    sizes: tuple[int, ...] = setting((128, 128), "Widths of the dense layers.", at_least=1)
    activation: Literal["relu", "elu", "gelu", "silu", "tanh"] = setting(
        "relu", "The non-linearity."
    )
    layer_norm: bool = setting(False, "Apply LayerNorm after each hidden layer.")

    def convolve(self, image: Array) -> Array:
        """Features of any shape [B, ...] from an image, [B, H, W, C]."""
        return image

    def encode(self, images: Sequence[Array], vector: Array) -> Array:
        """The input of the dense layers, [B, F]."""
        features = [self.convolve(image).reshape(len(image), -1) for image in images]
        return jnp.concatenate([*features, vector], axis=-1)

    def dense(self, x: Array, sizes: Sequence[int]) -> Array:
        for size in sizes:
            x = self.activate(nn.Dense(size, kernel_init=kernel_init)(x))
        return x

    def activate(self, x: Array) -> Array:
        if self.layer_norm:
            x = nn.LayerNorm()(x)
        return getattr(nn, self.activation)(x)

    def convolutions(self, image: Array, layers: Sequence[tuple[int, int, int]]) -> Array:
        """Convolutions, each given as (channels, kernel size, stride).

        They are padded only where a stride would otherwise leave the last pixels unseen.
        """
        x = image
        for channels, kernel, stride in layers:
            if min(x.shape[1:3]) < kernel:
                raise UserError(
                    f"Images of {image.shape[1]}x{image.shape[2]} are too small for the "
                    f"{self.choice_name} torso. Use --agent.torso=auto."
                )
            x = jnp.pad(x, [(0, 0), *((0, (kernel - n) % stride) for n in x.shape[1:3]), (0, 0)])
            layer = nn.Conv(
                channels,
                (kernel, kernel),
                stride,
                "VALID",
                kernel_init=kernel_init,
                conv_general_dilated=convolve,
            )
            x = self.activate(layer(x))
        return x


class Auto(Torso, name="auto"):
    """Dense layers, after the convolutions that suit the size of each image, if there are any."""

    def convolve(self, image: Array) -> Array:
        side = min(image.shape[1:3])
        return self.convolutions(image, _NATURE if side >= 64 else _SMALL if side >= 24 else _GRID)


class MLP(Torso, name="mlp"):
    """Dense layers alone. Images are flattened."""


class _Convolutional(Torso):
    def encode(self, images: Sequence[Array], vector: Array) -> Array:
        if not images:
            raise UserError(
                f"The {self.choice_name} torso needs images, and these observations hold none. "
                "Use --agent.torso=mlp."
            )
        return super().encode(images, vector)


class Nature(_Convolutional, name="nature"):
    """The three unpadded convolutions of Mnih et al. (2015), for 84x84 frames."""

    sizes: tuple[int, ...] = (512,)

    def convolve(self, image: Array) -> Array:
        return self.convolutions(image, _NATURE)


class Small(_Convolutional, name="small"):
    """Two convolutions, for frames of about 42x42."""

    sizes: tuple[int, ...] = (256,)

    def convolve(self, image: Array) -> Array:
        return self.convolutions(image, _SMALL)


class Grid(_Convolutional, name="grid"):
    """One 3x3 convolution, for boards such as MinAtar's (Young and Tian, 2019)."""

    sizes: tuple[int, ...] = (128,)

    def convolve(self, image: Array) -> Array:
        return self.convolutions(image, _GRID)
