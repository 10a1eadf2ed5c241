"""Undoes what jax2onnx changes in the process that imports or calls it."""

import contextlib
import logging
from collections.abc import Iterator

import jax.numpy as jnp


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Restores `jnp.cumsum`, which jax2onnx replaces, and stops it from adding a log handler."""
    cumsum, handler = jnp.cumsum, logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        jnp.cumsum = cumsum
