"""Jinja that goes before a chat template, and gives it what a build's settings gave it.

The template then writes the cache's prompts for a caller who passes nothing but messages.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import jinja2

from mm_assets.chat.jinja import compile_template
from mm_assets.chat.writer import Writer, turn
from mm_assets.errors import RowRejected

_START, _END = "{# Defaults from mm-assets, as in training. #}", "{# End of those defaults. #}"
_DIRECTIVE = re.compile(r"%-?[A-Za-z]")


def with_preamble(source: str, render: Mapping[str, Any], tokens: Mapping[str, Any]) -> str:
    """`render` is that part of a tokenizer contract, and `tokens` has `bos_token` and the like."""
    statements = [
        f"{{% set {name} = {name} if {name} is defined else {value!a} %}}"
        for name, value in render.get("template_variables", {}).items()
        if name.isidentifier()
    ]
    if day := render.get("template_date"):
        statements.append(_clock(date.fromisoformat(day), source))
    preamble = "".join(statements)
    if system := render.get("system_prompt"):
        first = turn("system", system)
        if not _takes_parts(preamble + source, tokens):
            first["content"] = system
        preamble += (
            "{% if messages[0].role != 'system' %}"
            f"{{% set messages = [{first!a}] + messages | list %}}{{% endif %}}"
        )
    # Jinja drops this line break, and would otherwise drop one that the template starts with.
    whole = f"{_START}{preamble}{_END}\n"
    # A model that was tuned with the same settings has it already.
    return whole + source if preamble and not source.startswith(whole) else source


def peeled(source: str) -> Iterator[str]:
    """`source`, and then what is left without each preamble in turn."""
    yield source
    while source.startswith(_START):
        yield (source := source.partition(f"{_END}\n")[2])


def _clock(day: date, source: str) -> str:
    """A template cannot format a date itself, so each directive that it holds is filled in."""
    directives = sorted(set(_DIRECTIVE.findall(source)))
    filters = "".join(f" | replace({one!a}, {day.strftime(one)!a})" for one in directives)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}"


def _takes_parts(source: str, tokens: Mapping[str, Any]) -> bool:
    """Whether the cache gave the template its system turn as a list of parts, or as a string."""
    template, chat = compile_template(source), [turn("system", "!"), turn("user", "?")]
    with suppress(jinja2.TemplateError, TypeError, AttributeError, RowRejected):
        as_parts = template.render(tokens, messages=chat, tools=None, add_generation_prompt=False)
        return as_parts == Writer(template, tokens).write(chat)
    return False
