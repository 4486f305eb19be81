"""What an audit finds, and the readers that turn damage into a finding rather than a crash."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from mm_assets.store.records import Damaged
from mm_assets.wording import some

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    name: str
    """The file of the store that is at fault."""
    fault: str
    """Reads on from the name: `is missing`."""


class Faults:
    """Gathers faults. Several threads may add to one."""

    def __init__(self) -> None:
        self._found: list[Fault] = []
        self.offenders: dict[str, str] = {}
        """Each sample, shard or file at fault, and its first fault."""

    def add(self, name: str, fault: str) -> None:
        self._found.append(Fault(name, fault))
        self.offenders.setdefault(name, fault)

    def require(self, holds: object, name: str, fault: str) -> bool:
        if not holds:
            self.add(name, fault)
        return bool(holds)

    def add_each(self, name: str, fault: str, offenders: list[str]) -> None:
        """One fault for all the samples or groups that share it, if there are any."""
        if offenders:
            self._found.append(Fault(name, f"{fault}: {some(offenders)}"))
            self.offenders = dict.fromkeys(offenders, f"{name} {fault}") | self.offenders

    def read(self, name: str, reader: Callable[[], T]) -> T | None:
        """What `reader` gives, or None if the file cannot be read."""
        try:
            return reader()
        except Damaged as damage:
            self.add(damage.name, damage.fault)
        except OSError as error:
            self.add(name, f"cannot be read ({error.strerror or error})")
        return None

    def parse(self, name: str, parser: Callable[[], T]) -> T | None:
        """As `read`, for a file that may match its digest and still hold nonsense."""
        with self.parsing(name):
            return self.read(name, parser)
        return None

    @contextmanager
    def parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, pa.ArrowException) as error:
            self.add(name, f"is not in the store's format ({type(error).__name__}: {error})")

    def sorted(self) -> tuple[Fault, ...]:
        return tuple(sorted(dict.fromkeys(self._found), key=lambda fault: fault.name))
