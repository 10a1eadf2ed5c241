"""Making a folder whole or not at all."""

import contextlib
import filecmp
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from bellmax.errors import UserError
from bellmax.storage import files


@contextlib.contextmanager
def drafting(out: str | os.PathLike[str], manifest: str) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block succeeds, and is removed if it fails.

    Nothing is overwritten. `out` may exist if it is empty, or if its `manifest` comes out the
    same, as it does when a notebook cell is run again.
    """
    if not str(out).strip():
        raise UserError("--out is empty. Name a new folder.")
    path = Path(out).expanduser().resolve()
    taken = UserError(f"{out} already holds something else. Use another --out, or remove it.")
    draft = path.with_name(f".{path.name[:100]}.draft-{secrets.token_hex(4)}")
    created = [folder for folder in path.parents if not folder.exists()]
    try:
        try:
            occupied = path.exists() and (not path.is_dir() or any(path.iterdir()))
            if occupied and not (path / manifest).is_file():
                raise taken
            draft.mkdir(parents=True)
        except OSError as error:
            raise UserError(
                f"Cannot write to {out}: {error.strerror}. Use another --out."
            ) from error
        with files.writing(Path(out)):
            yield draft
            if not occupied:
                draft.replace(path)
            elif not filecmp.cmp(draft / manifest, path / manifest, shallow=False):
                raise taken
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for folder in created:
            with contextlib.suppress(OSError):
                folder.rmdir()
