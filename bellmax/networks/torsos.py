"""Torsos: the layers between an observation and an agent's outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.errors import UserError
from bellmax.networks import flax_modules, layers, pooling
from bellmax.networks.initializers import Initializers, Scheme
from bellmax.networks.inputs import Inputs
from bellmax.settings import Part, setting
from bellmax.settings.arguments import as_setting
from bellmax.settings.base import fields
from bellmax.spaces import limits

# Each layer's channels, kernel size and stride.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((16, 6, 3), (32, 4, 2))
_GRID = ((16, 3, 1),)


class Torso(Part):
    """Convolutions on each image, then dense layers on the result and all other features.

    The methods run inside a Flax module, so they create layers inline. A torso of your own
    overrides `convolve`, or `encode` for full control. Wherever a torso is expected, the class of a
    plain Flax module, Linen or NNX, also works.

    Attributes:
      needs_images: whether observations without images are refused.
      gives: what the torso returns. Only a plain Flax module can give a row for each action.
    """

    needs_images: ClassVar[bool] = False
    gives: ClassVar[Literal["features", "action_features", "action_outputs"]] = "features"
    _also_takes: ClassVar[str] = ", or the class of a Flax module"

    sizes: tuple[int, ...] = setting(
        (128, 128), "Widths of the dense layers.", at_least=1, at_most=limits.MOST_UNITS
    )
    activation: Literal["relu", "elu", "gelu", "silu", "tanh"] = setting(
        "relu", "The activation function."
    )
    layer_norm: bool = setting(False, "Apply LayerNorm after each hidden layer.")
    init_scale: float = setting(
        Initializers().scale, "The variance of the initial weights, times the fan-in.", above=0
    )
    init_scheme: Scheme = setting(
        "uniform",
        "How the initial weights are drawn. uniform_biases also draws the biases, which otherwise "
        "start at 0. xavier replaces the fan-in by the mean of fan-in and fan-out.",
    )
    dtype: Literal["float32", "bfloat16"] = setting(
        "float32",
        "The type in which the hidden layers compute. bfloat16 suits accelerators, and wide dense "
        "layers on a CPU that supports it. Parameters, outputs and losses stay float32.",
    )

    def check(self) -> None:
        what = "--agent.torso.sizes lists {} layers"
        limits.require_within(len(self.sizes), limits.MOST_LAYERS, what, "Use fewer.")

    @classmethod
    def adopt(cls, value: Any) -> "Torso | type[Torso] | None":
        if flax_modules.is_module_class(value):
            return _torso_class(value)
        if flax_modules.is_module_class(type(value)):
            torso_class = _torso_class(value.__class__)
            return torso_class(**flax_modules.arguments_of(value, fields(torso_class)))
        return None

    @property
    def _initializers(self) -> Initializers:
        return Initializers(self.init_scheme, self.init_scale)

    @property
    def _options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "initializers": self._initializers}

    def convolve(self, image: Array) -> Array:
        """Applies the layers that each image goes through. By default there are none.

        Args:
          image: [B, H, W, C], with pixels from 0 to 1 unless they are standardised.

        Returns:
          Features of any shape, [B, ...].
        """
        return image

    def encode(self, images: Sequence[Array], vector: Array) -> Array:
        """Joins all inputs: by default, the flattened result of `convolve` and then the vector.

        Args:
          images: each [B, H, W, C].
          vector: real features, flags and one-hot categories, [B, F].

        Returns:
          The input of the dense layers, [B, F'].
        """
        if self.needs_images and not images:
            raise UserError(
                f"The {self.choice_name} torso needs images, and these observations hold none. "
                "Use --agent.torso=mlp."
            )
        features = [self.convolve(image).reshape(len(image), -1) for image in images]
        return jnp.concatenate([x.astype(self.dtype) for x in (*features, vector)], axis=-1)

    def dense(self, x: Array, sizes: Sequence[int], **noise: Any) -> Array:
        """Applies dense layers and their activations. `noise` and `noise_cut` make them noisy."""
        for size in sizes:
            x = self.activate(layers.dense(x, size, **noise, **self._options))
        return x

    def activate(self, x: Array) -> Array:
        """Applies LayerNorm, if it is chosen, and then the activation."""
        if self.layer_norm:
            axes = self._norm_axes(x)
            x = nn.LayerNorm(reduction_axes=axes, feature_axes=axes, dtype=self.dtype)(x)
        return getattr(nn, self.activation)(x)

    def _norm_axes(self, x: Array) -> tuple[int, ...]:
        return (-1,)

    def _padding(self, side: int, kernel: int, stride: int) -> tuple[int, int]:
        return 0, (kernel - side) % stride

    def convolutions(
        self, image: Array, shapes: Sequence[tuple[int, int, int]], *, motion: float = 1
    ) -> Array:
        """Applies convolutions, each given as (channels, kernel size, stride).

        They are padded only where a stride would otherwise skip the last pixels. The first weights
        the differences between channels `motion` times more than their mean.
        """
        x = image
        for depth, (channels, kernel, stride) in enumerate(shapes):
            if min(x.shape[1:3]) < kernel:
                raise UserError(
                    f"Images of {image.shape[1]}x{image.shape[2]} are too small for the "
                    f"{self.choice_name} torso. Use --agent.torso=auto."
                )
            margins = [self._padding(side, kernel, stride) for side in x.shape[1:3]]
            x = jnp.pad(x, [(0, 0), *margins, (0, 0)])
            layer = layers.Conv(channels, kernel, stride, 1 if depth else motion, **self._options)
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
    needs_images = True


class Nature(_Convolutional, name="nature"):
    """The three convolutions of Mnih et al. (2015), for 84x84 frames."""

    sizes: tuple[int, ...] = (512,)
    padded: bool = setting(
        False, "Use SAME padding in the convolutions, which gives 7,744 features, not 3,136."
    )
    norm_whole_maps: bool = setting(
        False, "Apply LayerNorm over a convolution's whole output, not each pixel's channels."
    )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        if fields(cls)["layer_norm"].convert("agent.torso.layer_norm", chosen["layer_norm"]):
            return {}
        return {"norm_whole_maps": "has no effect without --agent.torso.layer_norm."}

    def convolve(self, image: Array) -> Array:
        return self.convolutions(image, _NATURE)

    def _norm_axes(self, x: Array) -> tuple[int, ...]:
        return (1, 2, 3) if self.norm_whole_maps and x.ndim == 4 else super()._norm_axes(x)

    def _padding(self, side: int, kernel: int, stride: int) -> tuple[int, int]:
        if not self.padded:
            return super()._padding(side, kernel, stride)
        return jax.lax.padtype_to_pads([side], [kernel], [stride], "SAME")[0]


class Small(_Convolutional, name="small"):
    """Two convolutions, for frames of about 42x42."""

    sizes: tuple[int, ...] = (256,)
    motion: float = setting(
        1.0,
        "Weight the changes between stacked frames this many times more than their mean; 1 is off.",
        at_least=1,
    )

    def convolve(self, image: Array) -> Array:
        if self.motion != 1 and image.shape[-1] == 1:
            raise UserError(
                "--agent.torso.motion compares stacked frames, and these observations hold one. "
                "Use --agent.torso.motion=1."
            )
        return self.convolutions(image, _SMALL, motion=self.motion)


class Impala(_Convolutional, name="impala"):
    """Three stages of a convolution, pooling and two residual blocks (Espeholt et al., 2018).

    A stage halves each side by the maxima of 3x3 windows, and a block computes
    `x + conv(relu(conv(relu(x))))`. `BTR` adds `spectral_norm` and `pooled_size`.
    """

    sizes: tuple[int, ...] = (512,)
    channels: tuple[int, ...] = setting(
        (16, 32, 32), "The channels of each stage.", at_least=1, at_most=limits.MOST_UNITS
    )
    spectral_norm: bool = setting(
        False, "Divide each kernel in the residual blocks by its largest singular value."
    )
    centered_pooling: bool = setting(
        False, "Pad each stage's pooling on all sides, as PyTorch does, not as TensorFlow does."
    )
    pooled_size: int | None = setting(
        None,
        "Max-pool the last feature maps to this height and width; none leaves them as they are.",
        at_least=1,
        at_most=limits.LONGEST_IMAGE_SIDE,
    )

    def check(self) -> None:
        super().check()
        what = "--agent.torso.channels makes {} layers, five for each stage"
        limits.require_within(5 * len(self.channels), limits.MOST_LAYERS, what, "Use fewer.")

    def convolve(self, image: Array) -> Array:
        def same_size(x: Array, channels: int, *, spectral_norm: bool = False) -> Array:
            x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
            return layers.Conv(channels, 3, spectral_norm=spectral_norm, **self._options)(x)

        def half_block(x: Array) -> Array:
            return same_size(self.activate(x), x.shape[-1], spectral_norm=self.spectral_norm)

        x = image
        for width in self.channels:
            x = pooling.max_pool(same_size(x, width), centered=self.centered_pooling)
            for _ in range(2):
                x += half_block(half_block(x))
        x = self.activate(x)
        return pooling.adaptive_max_pool(x, self.pooled_size) if self.pooled_size else x


class Grid(_Convolutional, name="grid"):
    """One 3x3 convolution, for boards such as MinAtar's (Young and Tian, 2019)."""

    sizes: tuple[int, ...] = (128,)

    def convolve(self, image: Array) -> Array:
        return self.convolutions(image, _GRID)


class ModuleTorso(Torso):
    """Wraps a user's plain Flax module. The module's arguments replace the torso's settings."""

    __annotations__ = dict.fromkeys(fields(Torso), ClassVar)

    module_class: ClassVar[type]

    def check(self) -> None:
        """Accepts any arguments, since only the module knows what they mean."""


@functools.cache
def _torso_class(module_class: Any) -> type[ModuleTorso]:
    """Creates a torso class with one setting for each argument of a Flax module."""
    name, kinds, body = module_class.__name__, {}, {}
    for argument in flax_modules.constructor_arguments(module_class):
        if declared := as_setting(argument, f"An argument of {name}."):
            kinds[argument.name], body[argument.name] = declared
        elif argument.default is argument.empty:
            raise UserError(
                f"No flag can give {name}'s argument {argument.name}. Give it a default."
            )
    for label in ("__module__", "__qualname__", "__doc__"):  # Runs record the module's name.
        body[label] = getattr(module_class, label)
    body["gives"] = flax_modules.declared_output(module_class)
    return type(
        name, (ModuleTorso,), body | {"__annotations__": kinds, "module_class": module_class}
    )


def encode(torso: Torso, inputs: Inputs, *, train: bool) -> tuple[Array, Torso]:
    """Returns the input of the dense layers, [B, F], and the torso that describes those layers."""
    if not isinstance(torso, ModuleTorso):
        return torso.encode(inputs.images, inputs.vector), torso
    arguments = {name: getattr(torso, name) for name in fields(type(torso))}
    features = flax_modules.features(torso.module_class, arguments, inputs.structured, train=train)
    return features, MLP(sizes=())
