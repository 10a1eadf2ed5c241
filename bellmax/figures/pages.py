"""HTML pages that need no other file and run no script."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import jinja2


def render(
    package: str,
    template: str,
    drawings: Mapping[str, bytes],
    filters: Mapping[str, Callable[..., str]],
    **values: Any,
) -> str:
    """Renders a Jinja template from a package's `templates`, with SVG `drawings` as `images`."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name) for name in (package, "bellmax.figures")]
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= filters
    images = {name: base64.b64encode(svg).decode() for name, svg in drawings.items()}
    return environment.get_template(template).render(images=images, **values)
