"""Initialises and calls a Flax module, with its mutable collections and random streams."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.errors import UserError
from bellmax.networks import flax_modules
from bellmax.networks.inputs import Augment, Inputs, Scaler, structure, unpack
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.spec import Spec

MUTABLE_IN_TRAINING = nn.DenyList(["params", "intermediates"])


class Weights(NamedTuple):
    """Everything that a policy needs in order to act.

    Attributes:
      params: the parameters that the optimizer trains.
      scaler: the observation normalization, or None.
      collections: all other variables, such as batch statistics, by name; None if there are none.
    """

    params: Any
    scaler: Scaler | None
    collections: Any = None

    def collection(self, name: str) -> Any:
        """Returns the collection `name`, or None if there is none."""
        return (self.collections or {}).get(name)

    def with_collection(self, name: str, variables: Any) -> "Weights":
        """Returns a copy whose collection `name` is `variables`. An empty one is left out."""
        collections = {**(self.collections or {}), name: variables}
        if not variables:
            del collections[name]
        return self._replace(collections=collections or None)


class Forward(NamedTuple):
    """The result of one call of a network.

    Attributes:
      outputs: what the module returns, such as [B, A, N] for a `ValueNetwork`.
      features: the torso's output, [B, F].
      collections: the weights' collections after the call. An update should keep them.
    """

    outputs: Array
    features: Array
    collections: Any


class Network:
    """Calls a Flax module on packed observations, and manages its collections and random keys.

    Args:
      module: a Linen module such as `ValueNetwork`. It has a `torso`, and a method
        `forward(inputs, *args, train)` that returns its outputs and the torso's features.
      spec: the task.
    """

    def __init__(self, module: nn.Module, spec: Spec) -> None:
        self.module: Any = module
        self.spec = spec
        self._torso_name = module.torso.choice_name
        self._is_user_torso = ":" in self._torso_name

    def init(self, key: Array, *args: Any, normalize: bool = False) -> Weights:
        """Initialises the weights.

        Args:
          key: a JAX random key.
          *args: the module's further arguments, for a batch of one.
          normalize: whether the weights get a scaler, which a loop then fits.

        Raises:
          UserError: if a user's torso cannot be trained as it is written.
        """
        check = flax_modules.refusing_stray_nnx if self._is_user_torso else contextlib.nullcontext
        with check(self._torso_name), self._explaining():
            variables = self._init_variables(key, *args)
        params, collections = split_variables(variables, self._torso_name)
        return Weights(params, Scaler.identity(self.spec) if normalize else None, collections)

    @functools.cached_property
    def torso_layers(self) -> set[str]:
        """The names of a `ValueNetwork`'s layers that come before its features."""
        variables = jax.eval_shape(lambda: self._init_variables(jax.random.key(0), only_torso=True))
        return set(variables.get("params", ()))

    def apply(
        self,
        weights: Weights,
        obs: Array,
        *args: Any,
        train_key: Array | None = None,
        rngs: Mapping[str, Array] | None = None,
        augment: Augment | None = None,
    ) -> Forward:
        """Calls the module on a batch.

        Args:
          weights: the result of `init`, or of training.
          obs: packed observations, [B, ...].
          *args: the module's further arguments.
          train_key: makes this a training call. Dropout and any other random layer draw from the
            key, and batch statistics and other collections are updated. Without one, the call is
            deterministic and changes nothing.
          rngs: keys for named streams, such as the `noise` of noisy layers, in either kind of call.
          augment: changes the images, each [B, H, W, C], before the torso sees them.
        """
        variables = {"params": weights.params, **(weights.collections or {})}
        inputs = self._inputs(obs, weights.scaler, augment)
        call = functools.partial(self.module.apply, variables, inputs, *args, method="forward")
        if train_key is None:
            with self._explaining():
                outputs, features = call(train=False, rngs=dict(rngs or {}))
            return Forward(outputs, features, weights.collections)
        rngs = {**training_rngs(train_key), **(rngs or {})}
        (outputs, features), changed = call(train=True, rngs=rngs, mutable=MUTABLE_IN_TRAINING)
        collections = next_collections(weights.collections, changed, self._torso_name)
        return Forward(outputs, features, collections)

    def _init_variables(self, key: Array, *args: Any, **options: Any) -> Any:
        inputs = self._inputs(jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype))
        return self.module.init(key, inputs, *args, train=False, method="forward", **options)

    def _inputs(
        self, obs: Array, scaler: Scaler | None = None, augment: Augment | None = None
    ) -> Inputs:
        if isinstance(self.module.torso, ModuleTorso):
            return Inputs(structured=structure(self.spec, obs, scaler, augment))
        images, vector = unpack(self.spec, obs, scaler)
        return Inputs(augment(images) if augment else images, vector)

    def _explaining(self) -> contextlib.AbstractContextManager:
        if not self._is_user_torso:
            return contextlib.nullcontext()
        return flax_modules.explaining_failure(f"{self._torso_name} failed")


def training_rngs(key: Array) -> dict[str, Array]:
    """Returns the keys of a training call. Flax derives any other stream from `params`."""
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def split_variables(variables: Mapping[str, Any], owner: str) -> tuple[Any, Any]:
    """Splits a fresh module's variables into its parameters, and its other collections or None."""
    collections = dict(nn.unbox(variables))
    params = collections.pop("params", {})
    if sown := [name for name in collections if "loss" in name.lower()]:
        raise _unread_collection_error(owner, sown[0])
    # A weak type would not come back from a checkpoint.
    return params, jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), collections) or None


def next_collections(before: Any, changed: Mapping[str, Any], owner: str) -> Any:
    """Returns the collections after a training call, which must not change their shapes."""
    before = before or {}
    for name, collection in changed.items():
        if jax.tree.map(jnp.shape, collection) != jax.tree.map(jnp.shape, before.get(name, {})):
            raise _unread_collection_error(owner, name)
    after = {name: changed[name] for name in before}
    after = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), before, after)
    return jax.lax.stop_gradient(after) or None


def _unread_collection_error(owner: str, collection: str) -> UserError:
    return UserError(
        f"{owner} adds to the collection {collection!r} in training, which no loss would read. "
        "For a loss of your own, use --agent.auxiliary. Create other variables at initialisation."
    )
