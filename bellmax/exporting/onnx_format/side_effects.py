"""Undoing what jax2onnx changes in the process that imports or calls it."""

import contextlib
import logging
from collections.abc import Iterator

import jax.numpy as jnp


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """jax2onnx replaces `jnp.cumsum` for good, and its logging gives the root logger a handler."""
    cumsum, handler = jnp.cumsum, logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        jnp.cumsum = cumsum
