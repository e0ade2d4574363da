"""The HTML templates of the report and the app, which share `base.html` and its styles."""

from pathlib import Path
from typing import Any

import jinja2


def render_template(name: str, /, **context: Any) -> str:
    """`name` is relative to the package."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(name).render(context)
