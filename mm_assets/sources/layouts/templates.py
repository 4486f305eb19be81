"""`prompt_template` and `reply_template`: Jinja in its sandbox, over a row's fields."""

import json
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mm_assets.errors import RowRejected, SettingsError
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import MOST_VALUES, Cell, Number, Record
from mm_assets.sources.layouts.base import as_json, as_text
from mm_assets.sources.layouts.cells import nested

_ROW = "row"


class _BoundedSandbox(ImmutableSandboxedEnvironment):
    """A number in a row must not be able to fill the memory."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            size = right * left.bit_length() if type(left) is int else 0
        else:
            sides = ((left, right), (right, left))
            size = sum(len(a) * b for a, b in sides if isinstance(a, str | list | tuple))
        if size > MOST_VALUES:
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class FieldTemplate:
    def __init__(self, setting: str, settings: Settings) -> None:
        self.setting, source = setting, getattr(settings, setting)
        self._longest = settings.max_text_characters
        environment = _BoundedSandbox(undefined=jinja2.StrictUndefined, finalize=_printed)
        # A row must always give the same text, and a field may be named like a global.
        del environment.filters["random"]
        environment.globals = {"namespace": environment.globals["namespace"]}
        environment.filters["fromjson"] = lambda text: _typed(nested(text), "a value")
        environment.filters["tojson"] = _to_json
        environment.tests["none"] = lambda value: value is None or isinstance(value, _Null)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SettingsError(f"Setting {setting} is not valid Jinja: {error}") from None
        tree = environment.parse(source)
        self.names = meta.find_undeclared_variables(tree) | _keys_of_row(tree)
        """The fields that it reads."""

    def render(self, record: Record) -> str:
        whole = _ROW in self.names
        fields = {
            n: _typed(v, repr(n)) for n, v in record.fields.items() if whole or n in self.names
        }
        steps, pieces, length = 0, [], 0

        def counted_range(*limits: int) -> range:
            nonlocal steps
            if (steps := steps + len(range(*limits))) > MOST_VALUES:
                raise OverflowError(f"its ranges have over {MOST_VALUES:,} steps")
            return range(*limits)

        try:
            for piece in self._template.generate({_ROW: fields, "range": counted_range} | fields):
                pieces.append(piece)
                if (length := length + len(piece)) > self._longest:
                    break
        except RowRejected:
            raise
        except Exception as error:  # A filter may raise anything for a value of the wrong type.
            raise RowRejected("unfilled_template", f"{self.setting}: {error!s:.200}") from None
        if length > self._longest:
            limit = f"max_text_characters is {self._longest:,}"
            raise RowRejected("row_too_large", f"{self.setting} writes too much; {limit}")
        return as_text("".join(pieces), self.setting)


class _Null(jinja2.StrictUndefined):
    """False in a condition, and an error in the text, where Python's null would teach "None"."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __repr__(self) -> str:
        return str(self)


class _Decimal(float):
    """Is written as it was typed."""

    def __init__(self, typed: str) -> None:
        self._typed = str(typed)

    def __repr__(self) -> str:
        return self._typed


def _typed(value: Any, name: str) -> Any:
    value = nested(value) if isinstance(value, Cell) else value
    if isinstance(value, dict):
        return {key: _typed(item, f"{key!r} in {name}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item, f"an item of {name}") for item in value]
    if value is None or isinstance(value, bytes | RowRejected):
        return _Null(f"{name} is {'null' if value is None else 'not text'}")
    if isinstance(value, Number):
        number = as_json(value)
        return _Decimal(value) if isinstance(number, float | None) else number
    return str(value) if isinstance(value, str) else value


def _printed(value: Any) -> Any:
    if value is None or (callable(value) and not isinstance(value, jinja2.Undefined)):
        raise jinja2.TemplateError('it writes null or a method; a key such as "items" needs [ ]')
    if isinstance(value, Iterator | ItemsView | KeysView | ValuesView):  # As `map` gives.
        value = list(value)
    # Python would print a null within them as "Undefined".
    return _to_json(value) if isinstance(value, list | tuple | dict) else value


def _to_json(value: Any, **options: Any) -> str:
    def null(one: Any) -> None:
        if not isinstance(one, _Null):
            raise TypeError(f"{one} cannot be written as JSON")

    return json.dumps(value, **{"ensure_ascii": False, "default": null, **options})


def _keys_of_row(tree: nodes.Template) -> set[str]:
    """A field whose name is not a word is `row["its name"]`."""
    row = nodes.Name(_ROW, "load")
    items = (one.arg for one in tree.find_all(nodes.Getitem) if one.node == row)
    attributes = {one.attr for one in tree.find_all(nodes.Getattr) if one.node == row}
    return attributes | {key.value for key in items if isinstance(key, nodes.Const)}
