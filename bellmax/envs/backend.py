"""`Backend`, the interface of one kind of environment, such as Gymnasium's or ALE's.

To add a kind, write a `Backend` whose `open` returns an `Envs`, and list it in `task.BACKENDS`.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from bellmax.envs.base import Envs, MetricsFn
from bellmax.envs.device import DeviceEnv
from bellmax.envs.images import ImageChoice
from bellmax.envs.protocols import Protocol
from bellmax.settings import Ref
from bellmax.spaces.spec import Spec

# Whether to use action masks. Any text but "auto" is the name under which to look for the mask.
Masks: TypeAlias = Literal["auto"] | bool | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of a `Task`. `source` is the registration, factory or object that was named."""

    name: str
    source: Any
    args: Mapping[str, Any]
    protocol: Protocol | None
    max_episode_steps: int | None
    wrappers: Sequence[Ref]
    frame_stack: int
    images: ImageChoice
    masks: Masks


class Copies(NamedTuple):
    """The arguments of `Task.open` for one group. `indices` number its copies within the run."""

    indices: range
    seed: int = 0
    processes: int = 0
    metrics: MetricsFn | None = None
    cap_steps: int | None = None
    render: bool = False
    carried: Sequence[Any] = ()


class Independence(NamedTuple):
    """Says why an environment is not reproducible, or why two copies cannot be open at once."""

    warning: str | None = None
    conflict: str | None = None


class Backend(abc.ABC):
    """Opens environments of one kind. The constructor refuses the options that do not apply."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @staticmethod
    @abc.abstractmethod
    def accepts(recipe: Recipe) -> bool:
        """Checks whether the recipe describes an environment of this kind."""

    @abc.abstractmethod
    def open(self, copies: Copies) -> Envs:
        """Starts a group of copies, each at the beginning of an episode."""

    def spec(self) -> Spec:
        """Finds the observations and actions that an agent sees."""
        with self.open(Copies(range(1))) as envs:
            return envs.spec

    def declared_spec(self) -> Spec:
        """Reads the environment's spaces without taking a step, so it may lack stacks and masks."""
        return self.spec()

    def time_limit(self) -> int | None:
        """Returns the most steps that an episode can last, if the environment declares that."""
        return self.recipe.max_episode_steps

    def steps_checksum(self) -> int | None:
        """Returns a checksum of the observations and rewards of some seeded steps, if it can."""
        return None

    def flaws(self) -> list[str]:
        """Lists the reasons why a new run would learn or report something wrong."""
        return []

    def plays_in_order(self) -> bool:
        """Checks whether an episode is known to depend on those before it."""
        return False

    def examine(self, *, two_copies: bool) -> Independence:
        """Tests that a seed reproduces its episode and, if asked, that two copies can be open."""
        return Independence()

    def device_env(self) -> DeviceEnv | None:
        """Returns the JAX implementation for the compiled loop, if there is one."""
        return None
