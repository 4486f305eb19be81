"""Runs a template on blanks in place of texts, and notes all that it asks of them.

What a template writes follows from the answers that it gets. So any texts that give the same
answers are written as the blanks were. Joining texts, moving them between lists and asking whether
they are empty need no note. Whatever else cannot be noted marks the trace as lost.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from mm_assets.chat.jinja import compile_template, environment_of

MOST_BLANKS = 512
_FIRST, _LENGTH = 0xDC00, 32
"""Halves of surrogate pairs, which no valid text has. So many cannot be unpacked into names."""
_BLANK = re.compile(f"([{chr(_FIRST)}-{chr(_FIRST + MOST_BLANKS - 1)}])\\1{{{_LENGTH - 1}}}")
_ANY_OF_A_BLANK = re.compile(f"[{chr(_FIRST)}-{chr(_FIRST + MOST_BLANKS - 1)}]")
_OF_TYPES = "defined undefined none string mapping iterable sequence number boolean true false"
_OF_LISTS = "length count list first last reverse items map select reject selectattr rejectattr"
"""Filters that move a list's items, and look into one only through another filter or a test."""
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    "lteq": operator.le,
    "gteq": operator.ge,
    "in": lambda item, among: item in among,
    "notin": lambda item, among: item not in among,
}

Texts = Sequence[str]


def blank(number: int) -> str:
    return chr(_FIRST + number) * _LENGTH


def has_blank(value: Any) -> bool:
    """True also of an object that might hold one."""
    if isinstance(value, str):
        return _ANY_OF_A_BLANK.search(value) is not None
    if isinstance(value, dict | list | tuple):
        return any(map(has_blank, value.items() if isinstance(value, dict) else value))
    return not isinstance(value, int | float | jinja2.Undefined | None)


def as_format(text: str) -> str:
    """For `str.format`, which puts texts in the blanks' places."""
    escaped = text.replace("{", "{{").replace("}", "}}")
    return _BLANK.sub(lambda found: f"{{{ord(found[1]) - _FIRST}}}", escaped)


class Trace:
    def __init__(self) -> None:
        self.lost = False
        self._questions: dict[Any, Callable[[Texts], bool]] = {}

    def holds_for(self, texts: Texts) -> bool:
        try:
            return not self._questions or all(same(texts) for same in self._questions.values())
        except Exception:  # The template would fail on them, and rendering them says how.
            return False

    def note(self, ask: Callable[..., Any], *given: Any, **options: Any) -> Any:
        answer = ask(*given, **options)
        if has_blank([given, options]):
            question, expected = self._filler([given, options]), self._filler(answer)

            def same(texts: Texts) -> bool:
                given, options = question(texts)
                found, wanted = ask(*given, **options), expected(texts)
                return type(found) is type(wanted) and found == wanted

            self._questions[ask, repr([given, options])] = same
        return answer

    def _filler(self, value: Any) -> Callable[[Texts], Any]:
        kind = type(value)
        if not has_blank(value):
            return lambda _: value
        if kind is str and not has_blank(form := as_format(value)):
            return lambda texts: form.format(*texts)
        if kind in (list, tuple, dict):
            items = list(map(self._filler, value.items() if kind is dict else value))
            return lambda texts: kind([item(texts) for item in items])
        self.lost = True
        return lambda _: value


_current: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing() -> Iterator[Trace]:
    """Of all that `traced_template`s write meanwhile."""
    token = _current.set(trace := Trace())
    try:
        yield trace
    finally:
        _current.reset(token)


@lru_cache
def traced_template(source: str) -> jinja2.Template:
    environment = environment_of(_Watching)
    # Apart, since the filter `string`, unlike the test, spells out the texts in a list.
    for table, blind in ((environment.filters, "default"), (environment.tests, _OF_TYPES)):
        table.update({name: _watched(name, table[name]) for name in table.keys() - blind.split()})
    environment.filters.update(_compare=_compare, _lose=_lose)
    environment.optimized = False  # It would run filters now, outside any trace.
    tree = _Hooks().visit(environment.parse(source)).set_environment(environment)
    template = environment.from_string(tree.set_lineno(1))
    template.globals = compile_template(source).globals
    return template


def _trace() -> Trace:
    # Jinja works out constant output as it compiles.
    return _current.get(None) or Trace()


def _lose(value: Any, if_it_is: str = "anything") -> Any:
    """Gives the value back. The trace is lost if it has a blank and is of that kind."""
    spared = {"text": not isinstance(value, str), "no text": type(value) is str}
    if not spared.get(if_it_is) and has_blank(value):
        _trace().lost = True
    return value


def _compare(left: Any, name: str, right: Any) -> Any:
    if name in ("in", "notin") and isinstance(right, dict) and not has_blank(left):
        return _COMPARISONS[name](left, right)  # No key has a blank.
    return _trace().note(_COMPARISONS[name], left, right)


def _watched(name: str, function: Any) -> Any:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def watched(*arguments: Any, **options: Any) -> Any:
        passed, (value, *more) = arguments[:skipped], arguments[skipped:]
        if name in _OF_LISTS.split() and not isinstance(value, str):
            return function(*arguments, **options)
        if name == "join" and isinstance(value, Iterator):
            value = list(value)
        if name == "sameas":
            _lose(more)
        ask = (lambda *given, **named: function(*passed, *given, **named)) if passed else function
        return _trace().note(ask, value, *more, **options)

    return watched


class _Watching(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        # A text that is marked safe is no plain `str`, and escapes what is added to it.
        if operator == "+" and type(left) is type(right) and type(left) in (str, list):
            return left + right
        return _trace().note(self.binop_table[operator], left, right)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(_lose(argument), str) or argument.startswith("format"):
            _lose(obj, "text")
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The sandbox wraps `format`, so that `call` cannot tell whose it is.
        return super().getattr(_lose(obj, "text") if "format" in attribute else obj, attribute)

    def call(self, context: Any, function: Any, /, *given: Any, **options: Any) -> Any:
        owner = getattr(function, "__self__", None)
        own = {n: v for n, v in options.items() if n not in ("_loop_vars", "_block_vars")}
        if type(owner) is str:
            return _trace().note(getattr(str, function.__name__), owner, *given, **own)
        if isinstance(owner, dict) and function.__name__ == "get":
            _lose(given[:1])
        elif function is Namespace:
            _lose(given)
        elif not isinstance(function, Macro):
            _lose([given, own, owner if isinstance(owner, str | list | tuple) else None])
        return super().call(context, function, *given, **options)


class _Hooks(NodeTransformer):
    """For what Jinja compiles to plain Python, without asking its environment."""

    def generic_visit(self, node: Any, *_: Any, **__: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            if len(node.ops) == 1:
                return _hook("_compare", node.expr, nodes.Const(node.ops[0].op), node.ops[0].expr)
            node.expr = _losing(node.expr, "anything")
            for part in node.ops:
                part.expr = _losing(part.expr, "anything")
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_losing(one, "no text") for one in node.nodes]
        elif isinstance(node, nodes.For):
            node.iter = _losing(node.iter, "text")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            node.node = _losing(node.node, "text")
        elif isinstance(node, nodes.Pair):
            node.key = _losing(node.key, "anything")
        elif isinstance(node, nodes.EvalContextModifier):
            raise jinja2.TemplateError("It escapes what it writes.")
        elif getattr(node, "dyn_args", None):
            node.dyn_args = _losing(node.dyn_args, "text")
        return node


def _hook(name: str, value: nodes.Node, *arguments: nodes.Node) -> Any:
    return nodes.Filter(value, name, list(arguments), [], None, None)


def _losing(value: nodes.Node, kind: str) -> Any:
    return _hook("_lose", value, nodes.Const(kind))
