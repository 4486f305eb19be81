"""What an audit finds, and the guards that turn damage into a finding rather than a crash."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from mm_assets.store.records import Damaged
from mm_assets.wording import some


@dataclass(frozen=True)
class Fault:
    name: str
    """The file of the store that is at fault."""
    fault: str
    """Reads on from the name: `is missing`."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Raises `Damaged` for a file that cannot be read, or matches its digest and holds nonsense."""
    try:
        yield
    except OSError as error:
        raise Damaged(name, f"cannot be read ({error.strerror or error})") from error
    except (ValueError, LookupError, pa.ArrowException) as error:
        fault = f"is not in the store's format ({type(error).__name__}: {error})"
        raise Damaged(name, fault) from error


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

    @contextmanager
    def catching(self, name: str) -> Iterator[None]:
        """Ends the block with a fault, of that file unless the error names another.

        Each check that needs a damaged file ends in this way, and only the first names the file.
        """
        try:
            with blaming(name):
                yield
        except Damaged as damage:
            if damage.name not in self.offenders:
                self.add(damage.name, damage.fault)

    def sorted(self) -> tuple[Fault, ...]:
        return tuple(sorted(dict.fromkeys(self._found), key=lambda fault: fault.name))
