"""Runs every notebook in a real kernel, and fails unless each ends well and shows a picture
or a report.

BELLMAX_SCALE shortens their training.
"""

import argparse
import concurrent.futures
import functools
import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from stand_in import customers_like_hillstroms


def execute(path, kept):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        if "BELLMAX_SCALE" in os.environ:  # A quick trial downloads nothing.
            os.environ["BELLMAX_LOGS"] = str(Path(folder, "stand_in.csv"))
            customers_like_hillstroms().to_csv(os.environ["BELLMAX_LOGS"], index=False)
        nbclient.execute(notebook, cwd=folder, timeout=None)
    if kept:
        nbformat.write(notebook, Path(kept, path.name))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = sum(
        any(k.startswith(("image/", "text/markdown")) for k in one.get("data", {}))
        for one in outputs
    )
    print(f"{path.name}: {pictures} picture(s) or report(s)", flush=True)
    return pictures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kept", nargs="?", help="a folder to keep the results in")
    parser.add_argument("--only", default="*", help="one notebook's name, such as quick_start")
    arguments = parser.parse_args()
    paths = sorted(Path(__file__).parent.glob(f"{arguments.only}.ipynb"))
    if not paths:
        parser.error(f"there is no notebook {arguments.only}")
    os.environ["BELLMAX_CLONE"] = str(Path(__file__).resolve().parents[1])
    with concurrent.futures.ProcessPoolExecutor(2) as pool:
        pictures = list(pool.map(functools.partial(execute, kept=arguments.kept), paths))
    sys.exit(not all(pictures))
