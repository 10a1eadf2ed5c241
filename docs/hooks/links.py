"""Makes links that leave docs/, such as ../examples/loss.py, work on the site as on GitHub.

Whatever they lead to joins the site under repository/: Markdown and source files as pages, a
folder as a list of its files, and anything else as a download.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent.parent
ROOT = DOCS.parent
LANGUAGES = {".py": "python", ".toml": "toml", ".txt": "text", ".yaml": "yaml", "": "text"}
# Code matches first and has no `path`, so that what only looks like a link there is left alone.
LINK = re.compile(r"```.*?```|`[^`\n]*`|(?<=\]\()(?P<path>[^)#:\s]+)(?=[)#])", re.S)


def address(path: Path) -> str:
    """Where a file or folder of the repository lies on the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out names that start with a dot.
    parts = [part.lstrip(".") for part in path.relative_to(ROOT).parts]
    name = "/".join(["repository", *parts])
    if path.is_dir():
        return f"{name}/index.md"
    return f"{name}.md" if path.suffix in LANGUAGES else name


def as_markdown(path: Path) -> str:
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        names = sorted(file.name for file in path.iterdir() if file.is_file())
        return title + "".join(f"- [{name}]({name})\n" for name in names)
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"{title}````{LANGUAGES[path.suffix]}\n{text.rstrip()}\n````\n"


def destination(source: Path, link: re.Match[str]) -> Path | None:
    """What a link in `source` leads to. None leaves a broken link for MkDocs to report."""
    if not link["path"]:
        return None
    path = ((source if source.is_dir() else source.parent) / link["path"]).resolve()
    return path if path.exists() and path.is_relative_to(ROOT) else None


_sources: dict[str, Path] = {}  # Each page's place in the repository, by its address.


def on_files(files: Files, config: MkDocsConfig) -> Files:
    unread = [DOCS / file.src_uri for file in files.documentation_pages()]
    while unread:
        source = unread.pop()
        _sources[address(source)] = source
        for link in LINK.finditer(as_markdown(source)):
            path = destination(source, link)
            if not path or path.is_relative_to(DOCS) or address(path) in files.src_uris:
                continue
            if address(path).endswith(".md"):
                files.append(File.generated(config, address(path), content=as_markdown(path)))
                unread.append(path)
            else:
                files.append(File.generated(config, address(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = Path(page.file.src_uri).parent

    def repoint(link: re.Match[str]) -> str:
        path = destination(_sources[page.file.src_uri], link)
        return Path(os.path.relpath(address(path), here)).as_posix() if path else link[0]

    return LINK.sub(repoint, markdown)
