"""Resolves `--frame_store=auto` and `--env_groups=none` for the current hardware."""

import math

from bellmax.agents import Learner, ReplayLearner
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.hardware import device, hosts, sharding
from bellmax.training.learning import owner_of_replay, require_built_in_replay

_MIN_BYTES = 1024  # A smaller observation is as cheap to send as to look up.


def wants_frames_on_device(config: Config, learner: Learner) -> bool:
    """Decides whether to try keeping frames on the device. They may turn out not to fit."""
    if config.frame_store == "device":
        if sharding.count() > 1:
            raise UserError("--frame_store=device is for one device. Use --frame_store=host.")
        if config.demos:
            raise UserError("--demos join each batch on the host. Use --frame_store=host.")
        if isinstance(learner, ReplayLearner):
            require_built_in_replay(learner, "--frame_store=device", "Use --frame_store=host.")
        return True
    if config.frame_store == "host" or device.platform() == "cpu" or sharding.count() > 1:
        return False
    if config.demos or (isinstance(learner, ReplayLearner) and owner_of_replay(learner)):
        return False
    return math.prod(learner.spec.obs_shape) * learner.spec.obs_dtype.itemsize >= _MIN_BYTES


def count_groups(config: Config, learner: Learner) -> int:
    """Returns the number of groups of environments that take turns."""
    if hosts.size() > 1:
        if (config.env_groups or 1) > 1:
            raise UserError(
                "Several --num_hosts step their environments together. Remove --env_groups."
            )
        return 1
    if config.env_groups:
        return config.env_groups
    # A CPU has nothing to do meanwhile, and a small network acts in less time than a turn takes.
    has_work_meanwhile = device.platform() != "cpu" and learner.spec.has_images
    return 2 if has_work_meanwhile and config.num_envs > 1 and config.processes != 1 else 1
