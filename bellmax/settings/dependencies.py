"""Imports other packages, and gives the `pip` command that repairs a missing or broken one."""

import importlib
import importlib.metadata
import os
import traceback
from typing import TYPE_CHECKING, Any

from bellmax.errors import UserError, describe

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# These packages report their use to their makers unless a variable is set before they are imported.
_NO_TELEMETRY = {
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true"},
    "onnxruntime": {"ORT_DISABLE_TELEMETRY": "1"},
    "ray": {"RAY_USAGE_STATS_ENABLED": "0"},
    "wandb": {"WANDB_ERROR_REPORTING": "false"},
}
_PIP_NAMES = {"absl": "absl-py", "jaxlib": "jax", "PIL": "pillow", "sklearn": "scikit-learn"}


def require(module: str, *, extra: str, needed_by: str) -> Any:
    """Imports an optional package, with its telemetry off unless the user has turned it on.

    Args:
      module: the module's dotted name.
      extra: the extra of Bellmax that installs it.
      needed_by: the subject of the error message, such as `--ray`.

    Raises:
      UserError: if the package is missing or broken.
    """
    package = module.partition(".")[0]
    for name, value in _NO_TELEMETRY.get(package, {}).items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(module)
    except Exception as error:  # Packages of mismatched versions raise all kinds of errors.
        problem = _describe_failure(package, error, _requirements(extra))
        raise UserError(f"{needed_by} needs {package}, which {problem}") from error


def raise_if_broken(error: BaseException) -> None:
    """Raises UserError if `error` came from importing a package that Bellmax always needs."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>"]
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        modules.append(error.name)
    packages = [module.partition(".")[0] for module in modules]
    requirements = {requirement.name: requirement for requirement in _requirements()}
    for package in packages:
        if requirement := requirements.get(_PIP_NAMES.get(package, package.replace("_", "-"))):
            problem = _describe_failure(package, error, [requirement])
            raise UserError(f"Bellmax needs {package}, which {problem}") from error


def _describe_failure(package: str, error: BaseException, own: list["Requirement"]) -> str:
    """Says what is wrong with a package and how to repair it. `own` would install the package."""
    wanted = [f'"{one.name}{_extras(one)}{one.specifier}"' for one in own] or [package]
    if isinstance(error, ModuleNotFoundError) and error.name == package:
        return f"is not installed. Run: pip install {' '.join(wanted)}"
    problem, options = f"fails to import ({describe(error)[:200]}).", ""
    unmet = {f'"{one.name}{one.specifier}"': one for one in (*_requirements(), *own) if _unmet(one)}
    for one in unmet.values():
        problem += f" Bellmax does not work with {one.name} {version_of(one.name)}."
    if not unmet and not isinstance(error, ModuleNotFoundError):
        options = "--force-reinstall --no-deps "  # The versions are right, so the files are not.
    line = " ".join(dict.fromkeys([*unmet, *wanted]))
    return f"{problem} Run this, then restart Python: pip install {options}{line}"


def _requirements(extra: str = "") -> list["Requirement"]:
    """Returns the requirements of an extra or, without one, those that Bellmax always needs."""
    from packaging.requirements import Requirement

    def applies(requirement: Requirement, extra: str) -> bool:
        return not requirement.marker or requirement.marker.evaluate({"extra": extra})

    try:
        listed = [Requirement(line) for line in importlib.metadata.requires("bellmax") or []]
    except importlib.metadata.PackageNotFoundError:  # It runs from a folder, without an install.
        return []
    return [one for one in listed if applies(one, extra) and not (extra and applies(one, ""))]


def _extras(requirement: "Requirement") -> str:
    return f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""


def _unmet(requirement: "Requirement") -> bool:
    """Whether the package is installed in a version that the requirement rules out."""
    version = version_of(requirement.name)
    return version is not None and not requirement.specifier.contains(version, prereleases=True)


def version_of(package: str) -> str | None:
    """Returns the installed version of a package, by its `pip` name, or None."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
