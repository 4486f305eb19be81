"""The one way from a template to a page, in which users' text stays text."""

import base64
import hashlib
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from mm_assets.report import wording
from mm_assets.wording import counted, counted_media, plain, time_range


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode()


@cache
def _environment() -> jinja2.Environment:
    templates = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=templates,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: plain(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        clipped=wording.clipped,
        compact=wording.compact,
        counted=counted,
        percent=wording.percent,
        grouped="{:,}".format,
        place="{:.2%}".format,
    )
    style, *_ = templates.get_source(environment, "page.css")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(style=Markup(style), style_sha256=digest)
    environment.globals.update(counted_media=counted_media, time_range=time_range)
    return environment
