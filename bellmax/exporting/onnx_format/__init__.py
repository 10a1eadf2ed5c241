"""The format `onnx`: one model from raw observations to actions, and a manifest."""

import importlib.util
import os
from typing import Any

from bellmax.errors import UserError
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained
from bellmax.settings import flatten
from bellmax.storage import files
from bellmax.storage.drafts import drafting

MODEL = "model.onnx"
MANIFEST = "model.json"

_PACKAGES = ("jax2onnx", "onnx", "onnx_ir", "onnxruntime")


def write(policy: Policy, trained: Trained, out: str | os.PathLike[str]) -> None:
    """Makes the folder `out` for `policy`, whose header is that of `trained`."""
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise UserError(
            '--format=onnx needs packages that are not installed: pip install "bellmax[onnx]"'
        )
    from bellmax.exporting.onnx_format import model  # It imports them.

    with drafting(out, MANIFEST) as folder:
        data, description = model.build(policy)
        files.write(folder / MODEL, data)
        origin = {"sha256": {MODEL: files.checksum(data)}, **_describe_origin(policy, trained)}
        files.replace_json(folder / MANIFEST, description | origin)


def _describe_origin(policy: Policy, trained: Trained) -> dict[str, Any]:
    """The agent with its risk, and how long it was trained."""
    agent = policy.learner.agent
    risk = {name: value for name, value in flatten(agent).items() if name.split(".")[0] == "risk"}
    progress = {name: trained.header[name] for name in ("steps", "updates")}
    return {"agent": agent.choice_name, **risk, **progress}
