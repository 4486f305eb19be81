"""The one way from a template to a page, in which users' text stays text."""

import base64
import hashlib
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from mm_assets.lineage.checks import REJECT_RATE_WARNING
from mm_assets.report import marking, wording
from mm_assets.wording import counted, counted_media, plain, time_range

_STYLES = ("page.css", "browser.css")
_TABLE_ROWS = 200


def render(template: str, **values: Any) -> bytes:
    """`links` leads to other pages. A file has none."""
    page = _environment().get_template(template).render({"links": None, **values})
    # So that a link can lead to the first match. A user's text cannot spell this, being escaped.
    return page.replace('<mark class="match">', '<mark class="match" id="match">', 1).encode()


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
        matches=marking.matches,
        runs=marking.runs,
        percent=wording.percent,
        grouped="{:,}".format,
        place="{:.2%}".format,
    )
    style = "".join(templates.get_source(environment, name)[0] for name in _STYLES)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(style=Markup(style), style_sha256=digest)
    environment.globals.update(counted_media=counted_media, time_range=time_range)
    environment.globals.update(table_rows=_TABLE_ROWS, high_reject_rate=REJECT_RATE_WARNING)
    return environment
