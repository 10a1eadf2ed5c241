"""The files of a data set. Changing anything here needs a new format version."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.spaces.spec import Spec

FORMAT_VERSION = 1
MANIFEST = "dataset.json"

# `start` is the row of an episode's first step. `opens` is false if it continues after a gap.
EPISODE = np.dtype([("start", "<i8"), ("length", "<i8"), ("terminated", "?"), ("opens", "?")])

# Arrays that a data set may have beside those of `columns`. They are not part of the fingerprint,
# and a version that does not know one ignores it.
EXTRAS = {"proposed": np.int32, "assumed": np.bool_, "unknown": np.bool_}

# Optional arrays with one entry for each episode, in the order of `episodes.npy`. A name and a
# cluster are stored as `hash_texts` gives them, and a time is that of the episode's first step.
# Clusters decide which episodes are held out, so they alone are part of the fingerprint.
EPISODE_EXTRAS = {"names": np.uint64, "clusters": np.uint64, "times": np.float64}


def columns(spec: Spec, *, propensities: bool) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Returns each array's row shape and dtype, by name."""
    spec.require_listed("A data set can have")
    return {
        "obs": (spec.obs_shape[1:] if spec.frame_stack > 1 else spec.obs_shape, spec.obs_dtype),
        "action": ((), np.int32),
        "reward": ((), np.float32),
        **({"propensity": ((), np.float32)} if propensities else {}),
        **({"mask": ((spec.num_actions,), np.bool_)} if spec.masked else {}),
    }


def episode_index(
    start: ArrayLike, length: ArrayLike, terminated: ArrayLike = False, opens: ArrayLike = True
) -> np.ndarray:
    """Makes the rows of `episodes.npy`, [E]."""
    index = np.zeros(np.size(length), EPISODE)
    index["start"], index["length"] = start, length
    index["terminated"], index["opens"] = terminated, opens
    return index


def mix(words: np.ndarray) -> np.ndarray:
    """Hashes integers with SplitMix64 (Steele et al., 2014), which NumPy upgrades cannot change."""
    x = (words.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hash_rows(*arrays: np.ndarray) -> np.ndarray:
    """Hashes each row of the arrays, [N, ...], to 64 bits."""
    total = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        if array.dtype.kind == "f":  # Zero and NaN each have several bit patterns.
            array = np.where(np.isnan(array), np.nan, array + 0).astype("<f4").view("<u4")
        words = array.reshape(len(array), -1)
        weights = mix(np.arange(words.shape[1]))
        total = mix(total + np.einsum("ij,j->i", words, weights, dtype=np.uint64, casting="unsafe"))
    return total


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """Hashes each text to 64 bits, which are the same in every data set and on every machine."""
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def counting(lengths: np.ndarray) -> np.ndarray:
    """Concatenates `arange(n)` for each n of `lengths`."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
