"""The backend for Gymnasium and JAX environments, which are built one copy at a time."""

import functools

from gymnasium.envs.registration import EnvSpec

from bellmax.envs.backend import Backend, Copies, Independence, Recipe
from bellmax.envs.base import Envs
from bellmax.envs.device import BUILT_IN, DeviceEnv
from bellmax.envs.lookup import built_in
from bellmax.envs.processes import ProcessEnvs
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.single.building import Builder, call_factory
from bellmax.envs.single.independence import examine
from bellmax.envs.single.probing import Findings, probe
from bellmax.envs.spaces import spec_of
from bellmax.errors import UserError
from bellmax.spaces.spec import Spec


class GymnasiumBackend(Backend):
    """Builds each copy from a registration or a factory, in this process or in workers."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._make = Builder(recipe)

    @staticmethod
    def accepts(recipe: Recipe) -> bool:
        return isinstance(recipe.source, EnvSpec) or callable(recipe.source)

    def open(self, copies: Copies) -> Envs:
        if copies.processes > len(copies.indices):
            raise UserError(
                f"--processes={copies.processes} is more than the {len(copies.indices)} "
                "environment(s) to run. Lower it, or raise --num_envs."
            )
        profile, warnings, _ = self._probed
        for warning in warnings:
            profile.frame.notices.warn(warning)
        make = functools.partial(self._make, cap=copies.cap_steps, render=copies.render)
        if copies.processes and not copies.render:
            return ProcessEnvs(make, profile, copies)
        return SerialEnvs(make, profile, copies)

    @functools.cached_property
    def _probed(self) -> Findings:
        return probe(self._make, is_known=self._is_gymnasiums_own)

    def spec(self) -> Spec:
        return self._probed.profile.spec

    def declared_spec(self) -> Spec:
        with self._make.trial() as (env, _):
            return spec_of(env.observation_space, env.action_space, pictures=self.recipe.images)

    def time_limit(self) -> int | None:
        return self._probed.profile.time_limit

    def steps_checksum(self) -> int | None:
        return None if self._is_gymnasiums_own else self._probed.profile.steps_checksum

    def flaws(self) -> list[str]:
        return self._probed.flaws

    def plays_in_order(self) -> bool:
        return self._probed.profile.plays_in_order

    def examine(self, *, two_copies: bool) -> Independence:
        if self._is_gymnasiums_own:
            return Independence()
        return examine(self._make, two_copies=two_copies)

    @property
    def _is_gymnasiums_own(self) -> bool:
        """Whether it is one of Gymnasium's environments without wrappers, which needs no test."""
        source = self.recipe.source
        entry_point = str(source.entry_point) if isinstance(source, EnvSpec) else ""
        return entry_point.startswith("gymnasium.envs.") and not self.recipe.wrappers

    def device_env(self) -> DeviceEnv | None:
        recipe = self.recipe
        if recipe.wrappers or recipe.frame_stack > 1:
            return None
        if recipe.name in BUILT_IN:
            env = call_factory(recipe.name, built_in(recipe.name), recipe.args)
            return env if isinstance(env, DeviceEnv) else None
        if isinstance(recipe.source, EnvSpec):
            return None
        with self._make.trial():
            return self._make.adapter.device_env if self._make.adapter else None
