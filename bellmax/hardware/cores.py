"""How many CPU cores this process may use. Importing this module does not import JAX."""

import os

# JAX, OpenMP, OpenBLAS and joblib each size their threads by one of these.
_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


def count_cores() -> int:
    """Counts the cores that the affinity mask, a container's CPU quota and `limit_cores` allow."""
    import joblib  # It takes a moment to import, and most runs never ask.

    return joblib.cpu_count()


def limit_cores(count: int) -> None:
    """Limits each library that this process has not started yet to `count` threads."""
    os.environ.update(dict.fromkeys(_VARIABLES, str(count)))
