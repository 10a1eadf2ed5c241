"""A run from before `--pictures` and `--masks` goes on reading its environment as it did."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax.envs.spaces import spec_of
from bellmax.runs.resume import continue_with
from bellmax.settings import flatten
from tests.envs.scripted import TWO, Scripted
from tests.helpers import ROOT

TABLE = spaces.Box(0, 1, (30, 16))


def market(goal=(0, 1)):
    return Scripted(TABLE, obs=np.zeros(TABLE.shape), action_masks=lambda: [True, False])


def configure(**named):
    given = {"agent": "dqn", "env": market, "env_args": {"goal": (2, 3)}, "schedule_steps": 99}
    return bellmax.configure(**given | named)


def test_older_run_reads_images_masks_and_env_args_as_before(caplog):
    new = ("wrappers", "frame_stack", "pictures", "masks")
    settings = {name: value for name, value in flatten(configure()).items() if name not in new}
    spec = spec_of(TABLE, TWO, pictures=True)
    record = {"settings": settings | {"env_args": {"goal": [2, 3]}}, "spec": spec.to_json()}
    for _ in range(2):  # The first resume writes the new settings into the record.
        config = continue_with(configure(), record, Path("run"))
        assert config.task().spec == spec and config.env_args == {"goal": [2, 3]}
        record["settings"] = flatten(config)
    assert caplog.text.count("goes on without them") == 1
    with pytest.raises(bellmax.UserError, match="--masks"):
        continue_with(configure(masks=True), record, Path("run"))


def test_spec_is_serialized_as_in_the_release():
    """Importing into the folder of the same import compares the two manifests."""
    folder = ROOT / "tests/data/dataset-format-1"
    (manifest,) = folder.glob("*.json")
    written = json.loads(json.dumps(bellmax.Dataset(folder).spec.to_json()))
    assert written == json.loads(manifest.read_text())["spec"]
