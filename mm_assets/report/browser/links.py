"""What an address asks for, and the addresses that its page links to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlencode

from starlette.requests import Request

from mm_assets.errors import SettingsError
from mm_assets.report.choice import Choice
from mm_assets.report.subject import Subject
from mm_assets.store.pages import LAST_BUILD

_FIELDS = ("text", "id", "dataset", "config", "split", "shard", "row", "reason", "where")
_MOST_DIGITS = 18


@dataclass(frozen=True)
class Links:
    """They are relative, so that a proxy may serve the pages under any path."""

    root: str
    release: str = ""
    search: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request, subject: Subject | None = None) -> Self:
        root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
        search = {name: value for name in _FIELDS if (value := request.query_params.get(name))}
        return cls(root, (subject.release or LAST_BUILD) if subject else "", search)

    def choice(self) -> Choice:
        given: dict[str, Any] = dict(self.search)
        ids = tuple(given.pop("id", "").replace(",", " ").split())
        row = whole_number("row", given.pop("row")) if "row" in given else None
        return Choice(**given, ids=ids, row=row)

    def to(self, page: str = "", /, **query: Any) -> str:
        """A page of this release."""
        path = f"{self.root}{self.release}/{page}".removesuffix("/")
        return f"{path}?{urlencode(query)}" if query else path

    def searched(self, page: str, /, **query: Any) -> str:
        """With this page's search."""
        return self.to(page, **{**self.search, **query})

    def row(self, sample_id: str) -> str:
        return self.searched(f"rows/{sample_id}") + "#match" * ("text" in self.search)

    def diff(self, old: str, new: str, **query: Any) -> str:
        return f"{self.root}diff?{urlencode({'old': old, 'new': new, **query})}"


@dataclass(frozen=True)
class Paging:
    total: int
    size: int
    page: int

    @classmethod
    def of(cls, request: Request, total: int, size: int) -> Self:
        asked = whole_number("page", request.query_params.get("page") or "1")
        return cls(total, size, max(1, min(asked, -(-total // size))))

    @property
    def pages(self) -> int:
        return -(-self.total // self.size)

    @property
    def span(self) -> slice:
        return slice((self.page - 1) * self.size, min(self.page * self.size, self.total))


def whole_number(name: str, text: str) -> int:
    digits = text.strip().replace(",", "")
    if not (digits.isdecimal() and len(digits) <= _MOST_DIGITS):
        raise SettingsError(f"A {name} is a whole number such as 12, and not {text[:40]!r}.")
    return int(digits)
