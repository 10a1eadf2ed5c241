"""Seeds for runs, environments and episodes."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hashes `parts` into a 31-bit seed, so that neighbouring runs share no random numbers."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
