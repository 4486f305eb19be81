"""Compiling a chat template as transformers does, and the plain ChatML that can replace one."""

import json
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

CHATML = (
    "{% set offer %}{% if tools %}<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools>{% endif %}{% endset %}"
    "{% if tools and messages[0].role != 'system' %}"
    "<|im_start|>system\n{{ offer }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}"
    "<think>\n{{ message.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content or [] %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|>' "
    "+ ('<|video_pad|>' if part.type == 'video' else '<|image_pad|>') + '<|vision_end|>' }}"
    "{% endfor %}{% endif %}"
    "{% if tools and loop.first and message.role == 'system' %}{{ '\\n\\n' + offer }}{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ '\\n' if message.content or not loop.first }}"
    "<tool_call>\n{{ (call.function or call) | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@lru_cache
def compile_template(source: str) -> jinja2.Template:
    template = environment_of(ImmutableSandboxedEnvironment).from_string(source)
    template.globals = dict(template.globals)  # Each render copies them, and a ChainMap is slow.
    return template


def environment_of(kind: type[ImmutableSandboxedEnvironment]) -> jinja2.Environment:
    environment = kind(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = _raise
    environment.filters["tojson"] = to_json
    return environment


class _Generation(Extension):
    """Accepts the block with which some templates mark the assistant's words."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
