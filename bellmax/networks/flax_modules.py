"""Builds and calls a user's own Flax module, Linen or NNX, inside a Bellmax network."""

import contextlib
import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import DictKey

from bellmax.errors import PluginError, UserError, describe_in_place
from bellmax.settings import dependencies

# The usual names of the argument that tells training from acting, and their values in training.
_MODES = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
_MODES["deterministic"] = False
_MODE_PATTERN = re.compile("train|eval|determin|infer|test|running|update_stat")
_TRAIN_ADVICE = (
    "A Flax module's __call__ can take `train`, for BatchNorm(use_running_average=not train), "
    "Dropout(rate, deterministic=not train) and the like."
)
_MISSING_VARIABLES = (flax.errors.ScopeParamNotFoundError, flax.errors.ScopeVariableNotFoundError)
_OUTPUTS = ("features", "action_features", "action_outputs")
_NNX_GIVEN = ("rngs", "obs")
_NNX_STATE = "nnx_state"  # The collection of an NNX module's variables other than parameters.


def is_module_class(cls: object) -> bool:
    """Checks whether `cls` is the class of a Linen or NNX module."""
    return isinstance(cls, type) and (issubclass(cls, nn.Module) or _is_nnx(cls))


def _is_nnx(cls: type) -> bool:
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and its users have imported it.
    return nnx is not None and issubclass(cls, nnx.Module)


def constructor_arguments(cls: Any) -> list[inspect.Parameter]:
    """Lists the constructor arguments of a module that the user may choose."""
    given = {*_MODES, *(_NNX_GIVEN if _is_nnx(cls) else ("parent", "name"))}
    return [argument for name, argument in _arguments(cls.__init__).items() if name not in given]


def arguments_of(module: Any, flags: Collection[str]) -> dict[str, Any]:
    """Returns a module instance's values for `flags`. Its other arguments must be the defaults."""
    cls = type(module)
    if _is_nnx(cls):
        raise UserError(
            f"Give the class {cls.__name__}, not a module made from it: each run builds its own, "
            "from its seed. Its arguments are settings, such as agent.torso.width."
        )
    for field in dataclasses.fields(module):
        if not field.init or field.name in (*flags, *_MODES, "parent", "name"):
            continue
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if getattr(module, field.name) is not default and getattr(module, field.name) != default:
            raise UserError(
                f"A run cannot record {cls.__name__}'s argument {field.name}. Make this value its "
                "default, in a subclass if need be, and give that class."
            )
    return {name: getattr(module, name) for name in flags}


def _arguments(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the named arguments of an unbound method."""
    _self, *rest = inspect.signature(method).parameters.values()
    return {p.name: p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _accepted(method: Callable[..., Any], *, train: bool, **others: Any) -> dict[str, Any]:
    """Selects the mode arguments, and those of `others`, that `method` takes."""
    offered = {name: train == in_training for name, in_training in _MODES.items()} | others
    return {name: offered[name] for name in _arguments(method) if name in offered}


def declared_output(cls: Any) -> str:
    """Returns the class attribute `gives`, which is "features" by default."""
    gives = getattr(cls, "gives", "features")
    if gives not in _OUTPUTS:
        raise UserError(f"{cls.__name__}.gives must be one of {_OUTPUTS}, not {gives!r}.")
    return gives


def features(cls: Any, arguments: Mapping[str, Any], obs: Any, *, train: bool) -> Array:
    """Calls `cls(**arguments)` on a batch of observations, inside a compact Linen method."""
    for name, argument in _arguments(cls.__call__).items():
        if name not in _MODES and isinstance(argument.default, bool) and _MODE_PATTERN.search(name):
            raise UserError(
                f"{cls.__name__}'s argument {name} would stay {argument.default} in training and "
                "in acting alike. Call it `train`, which Bellmax sets."
            )
    shapes = jax.tree.map(lambda x: f"[{', '.join(map(str, ('B', *x.shape[1:])))}]", obs)
    with explaining_failure(f"{cls.__name__} failed on observations of shape {shapes}"):
        if _is_nnx(cls):
            found = _FromNNX(cls, tuple(arguments.items()), name="torso")(obs, train=train)
        else:
            module = cls(**arguments, **_accepted(cls.__init__, train=train), name="torso")
            found = module(obs, **_accepted(cls.__call__, train=train))
    is_per_action = declared_output(cls) != "features"
    size, shape = len(jax.tree.leaves(obs)[0]), getattr(found, "shape", ())
    if len(shape) not in ((2, 3) if is_per_action else (2,)) or len(found) != size:
        given = f"the shape {shape}" if shape else f"a {type(found).__name__}"
        wanted = "a row for each action, [B, A, F]" if is_per_action else "features, [B, F]"
        raise UserError(
            f"{cls.__name__} must return one array with {wanted}, and gave {given} for a batch of "
            f"{size}. Flatten any further axes into F, and keep the batch axis first."
        )
    return (jnp.atleast_3d(found) if is_per_action else found).astype(jnp.float32)


@contextlib.contextmanager
def explaining_failure(what: str, *, cure: str = "") -> Iterator[None]:
    """Turns an exception in a user's layers into a short error with its file and line."""
    try:
        yield
    except UserError:
        raise
    except flax.errors.InvalidRngError as error:
        raise UserError(
            f"{what}: it draws random numbers outside training. {_TRAIN_ADVICE}"
        ) from error
    except flax.errors.ModifyScopeVariableError as error:
        raise UserError(
            f"{what}: it changes variables outside training. {_TRAIN_ADVICE}"
        ) from error
    except _MISSING_VARIABLES as error:
        raise UserError(
            f"{what}: its layers do not fit the saved weights. If it has been edited since "
            "training, change it back."
        ) from error
    except Exception as error:
        dependencies.raise_if_broken(error)
        raise PluginError(f"{what}. {describe_in_place(error)}. {cure}".strip()) from error


class _FromNNX(nn.Module):
    """Wraps an NNX module, and stores its variables in Linen's collections.

    It is built anew in each trace, which gives its random streams that call's key. The arrays that
    its constructor draws are then replaced by the stored ones, so XLA never computes them.
    """

    module_class: Any
    arguments: tuple[tuple[str, Any], ...]

    @nn.compact
    def __call__(self, obs: Any, *, train: bool) -> Any:
        from flax import nnx

        cls = self.module_class
        key = self.make_rng("params") if self.has_rng("params") else jax.random.key(0)
        example = jax.tree.map(lambda x: jnp.zeros_like(x[:1]), obs)
        given = _accepted(cls.__init__, train=train, rngs=nnx.Rngs(key), obs=example)
        module = cls(**dict(self.arguments), **given)
        _mark_arrays_as_data(module)

        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        graph, params, streams, rest = parts
        params, rest = self._stored("params", params), self._stored(_NNX_STATE, rest)
        module = nnx.merge(graph, params, streams, rest, copy=True)
        if not train:
            module.eval()
        call_rngs = nnx.Rngs(jax.random.fold_in(key, 1))
        found = module(obs, **_accepted(cls.__call__, train=train, rngs=call_rngs))

        if train:
            kept = nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate))
            for name, value in _named_leaves(nnx.state(module, kept)).items():
                self.put_variable(_NNX_STATE, name, value)
        return found

    def _stored(self, collection: str, fresh: Any) -> Any:
        """Replaces the leaves of `fresh` by the stored variables, which `fresh` initialises."""
        leaves = [
            self.variable(collection, name, lambda value=value: value).value
            for name, value in _named_leaves(fresh).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def _mark_arrays_as_data(module: Any) -> None:
    """Marks traced plain arrays as data, since NNX would otherwise leave them out of the state."""
    from flax import nnx

    def is_kept(node: Any) -> bool:
        return isinstance(node, nnx.Variable | nnx.Pytree)

    def is_traced(value: Any) -> bool:
        leaves = jax.tree.leaves(value, is_leaf=is_kept)
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

    for _, node in list(nnx.iter_graph(module)):
        if isinstance(node, nnx.Module):
            for name, value in list(vars(node).items()):
                if is_traced(value):
                    setattr(node, name, nnx.data(value))


def _named_leaves(state: Any) -> dict[str, Array]:
    """Flattens an NNX state into a dict of arrays with dotted names."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        # A key may be a path of its own, as in nnx.SpectralNorm.
        keys = jax.tree.leaves([step.key for step in path if isinstance(step, DictKey)])
        inner = [step for step in path if not isinstance(step, DictKey)]
        name = ".".join(map(str, keys)) + jax.tree_util.keystr(tuple(inner)).removeprefix(".value")
        named[name] = jnp.asarray(leaf)
    return named


@contextlib.contextmanager
def refusing_stray_nnx(owner: str) -> Iterator[None]:
    """Raises if Linen code in the block calls an NNX module that has parameters.

    Linen cannot see those parameters, so they would silently never be trained. Nothing in
    Flax reports such a call, so Python's profiling hook watches for it.
    """
    if sys.getprofile():
        yield
        return
    strays: list[Any] = []

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == "__call__" and code.co_argcount:
            called = frame.f_locals.get(code.co_varnames[0])
            if _is_nnx(type(called)) and not _is_bridged(frame):
                strays.append(called)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
    for module in strays:
        nnx = sys.modules["flax.nnx"]
        if any(isinstance(node, nnx.Param) for _, node in nnx.iter_graph(module)):
            raise UserError(
                f"{owner} calls the NNX module {type(module).__name__} from Linen code, where its "
                "parameters would never train. Write it in Linen alone or, for a torso, in NNX "
                "alone: --agent.torso takes an NNX module's class as it is."
            )


def _is_bridged(frame: types.FrameType | None) -> bool:
    """Checks whether a caller stores the NNX variables, as `_FromNNX` and Flax's bridge do."""
    while frame:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        if module.startswith("flax.nnx.bridge") or name == "_FromNNX.__call__":
            return True
        frame = frame.f_back
    return False
