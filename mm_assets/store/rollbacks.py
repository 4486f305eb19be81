"""The record of each rollback, and the hold that the last one puts on the automation."""

import re
from contextlib import suppress

from mm_assets.store.records import Damaged, WhoAndWhen, seal
from mm_assets.store.store import Store

_FOLDER = "rollbacks"
_NAME = re.compile(rf"{_FOLDER}/\d+T\d+\.json")
_HOLD = "hold.json"


class Rollback(WhoAndWhen):
    previous: str | None
    release: str
    reason: str | None

    def holding(self) -> str:
        return (
            f"{self.who} rolled back to release {self.release} at {self.when:%Y-%m-%d %H:%M} UTC. "
            "The automation waits until someone builds by hand."
        )


def record_rollback(store: Store, rollback: Rollback) -> None:
    store.files.write(_HOLD, seal(rollback))
    store.files.write(f"{_FOLDER}/{rollback.when:%Y%m%dT%H%M%S%f}.json", seal(rollback))


def read_rollbacks(store: Store) -> list[Rollback]:
    names = filter(_NAME.fullmatch, store.files.list(_FOLDER))
    return [store.read_record(Rollback, name) for name in names]


def read_hold(store: Store) -> Rollback | None:
    return None if store.read(_HOLD) is None else store.read_record(Rollback, _HOLD)


def undone_by(store: Store, release: str) -> Rollback | None:
    """The hold, if a rollback has taken this release out of use."""
    with suppress(Damaged):  # A build by hand is the way out of a damaged hold too.
        hold = read_hold(store)
        if hold and hold.release != release:
            return hold if any(one.previous == release for one in read_rollbacks(store)) else None
    return None


def end_hold(store: Store) -> None:
    if store.read(_HOLD) is not None:
        store.files.delete(_HOLD)
