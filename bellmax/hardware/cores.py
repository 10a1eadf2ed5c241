"""How many CPU cores this process may use. Importing this module does not import JAX."""

# JAX, OpenMP, OpenBLAS and joblib each size their threads by one of these.
_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT")


def count_cores() -> int:
    """Counts the cores that the affinity mask, the CPU quota and `thread_limits` all allow."""
    import joblib  # It takes a moment to import, and most runs never ask.

    return joblib.cpu_count()


def thread_limits(count: int) -> dict[str, str]:
    """Returns the environment variables that limit a new process to `count` threads."""
    return dict.fromkeys(_VARIABLES, str(count))
