"""The `onnx` format: one model from raw observations to actions, and a manifest."""

import os

from bellmax.exporting.onnx_format.side_effects import leaving_no_trace
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained
from bellmax.settings import dependencies, flatten
from bellmax.storage import files
from bellmax.storage.drafts import drafting

MODEL = "model.onnx"
MANIFEST = "model.json"

_MODULES = ("onnxruntime", "onnx", "onnx_ir", "flax.nnx", "jax2onnx")


def write(policy: Policy, trained: Trained, out: str | os.PathLike[str]) -> None:
    """Writes `policy` to the new folder `out`. `trained` holds its header."""
    with leaving_no_trace():
        for module in _MODULES:
            dependencies.require(module, extra="onnx", needed_by="--format=onnx")
    from bellmax.exporting.onnx_format import model  # It imports those optional modules.

    agent = policy.learner.agent
    risk = {name: value for name, value in flatten(agent).items() if name.split(".")[0] == "risk"}
    progress = {name: trained.header[name] for name in ("steps", "updates")}
    with drafting(out, MANIFEST) as folder:
        data, manifest = model.build(policy)
        files.write(folder / MODEL, data)
        manifest |= {"sha256": {MODEL: files.checksum(data)}, "agent": agent.choice_name}
        files.replace_json(folder / MANIFEST, manifest | risk | progress)
