"""Creates a folder atomically: either all of it appears, or none."""

import contextlib
import filecmp
import glob
import os
import platform
import secrets
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import psutil

from bellmax.errors import Interrupted, UserError, ending_signals, handling
from bellmax.storage import files


@contextlib.contextmanager
def drafting(out: str | os.PathLike[str], manifest: str) -> Iterator[Path]:
    """Yields an empty folder that becomes `out` if the block succeeds, and is removed otherwise.

    Nothing is overwritten. `out` may exist if it is empty, or if its `manifest` comes out the
    same, as it does when a notebook cell is run again.
    """
    if not str(out).strip():
        raise UserError("--out is empty. Name a new folder.")
    path = Path(out).expanduser().resolve()
    taken = UserError(f"{out} already holds something else. Use another --out, or remove it.")
    prefix = f".{path.name[:100]}.draft-{files.checksum(platform.node().encode())[:8]}"
    draft = path.with_name(f"{prefix}-{os.getpid()}-{secrets.token_hex(4)}")
    fatal = [number for number in ending_signals() if signal.getsignal(number) is signal.SIG_DFL]

    def interrupt(number: int, _: object) -> None:
        """Raises as Ctrl-C does, so that the draft is removed."""
        name = signal.Signals(number).name
        raise Interrupted(f"Stopped by {name}. {out} was not written.", number)

    with files.removing_new_folders(path.parent), contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        try:
            occupied = path.exists() and (not path.is_dir() or any(path.iterdir()))
            if occupied and not (path / manifest).is_file():
                raise taken
            _remove_orphans(path.parent, prefix)
            draft.mkdir(parents=True)
        except OSError as error:
            raise UserError(
                f"Cannot write to {out}: {error.strerror}. Use another --out."
            ) from error
        with handling(fatal, interrupt), files.writing(Path(out)):
            yield draft
            if not occupied:
                with contextlib.suppress(FileNotFoundError):
                    path.rmdir()  # Windows cannot rename a folder over an empty one.
                draft.replace(path)
            elif not filecmp.cmp(draft / manifest, path / manifest, shallow=False):
                raise taken


def _remove_orphans(folder: Path, prefix: str) -> None:
    """Removes the drafts that killed processes on this machine left behind."""
    for draft in folder.glob(f"{glob.escape(prefix)}-*-*"):
        owner = draft.name.split("-")[-2]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(draft, ignore_errors=True)
