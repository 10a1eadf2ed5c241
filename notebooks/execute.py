"""Runs every notebook in a real kernel, and fails unless each ends well and shows a picture.

BELLMAX_SCALE shortens their training. With a folder as an argument, the results are kept there.
"""

import concurrent.futures
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=None)
    for kept in sys.argv[1:2]:
        nbformat.write(notebook, Path(kept, path.name))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = sum(any(k.startswith("image/") for k in one.get("data", {})) for one in outputs)
    print(f"{path.name}: {pictures} picture(s)", flush=True)
    return pictures


if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(execute, sorted(Path(__file__).parent.glob("*.ipynb"))))))
