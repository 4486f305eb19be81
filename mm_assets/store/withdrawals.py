"""What stays of a release that `purge` has removed."""

import re

from mm_assets.errors import StoreError
from mm_assets.store.records import WhoAndWhen, seal
from mm_assets.store.store import Store

_FOLDER = "withdrawn"
_NAME = re.compile(rf"{_FOLDER}/[0-9a-f]{{16}}\.json")


class Withdrawal(WhoAndWhen):
    release: str
    exclusions: list[str]
    reasons: list[str]
    successor: str | None


def write_withdrawal(store: Store, withdrawal: Withdrawal) -> None:
    store.files.write(f"{_FOLDER}/{withdrawal.release}.json", seal(withdrawal))


def read_withdrawals(store: Store, start: str = "") -> list[Withdrawal]:
    own = filter(_NAME.fullmatch, store.files.list(_FOLDER))
    names = (name for name in own if name.startswith(f"{_FOLDER}/{start}"))
    return [store.read_record(Withdrawal, name) for name in names]


def refuse_withdrawn(store: Store, start: str) -> None:
    for gone in read_withdrawals(store, start)[:1]:
        successor, later = gone.successor, {one.release: one for one in read_withdrawals(store)}
        while successor in later and store.read(f"releases/{successor}.json") is None:
            successor = later.pop(successor).successor
        raise StoreError(
            f"Release {gone.release} was withdrawn on {gone.when:%Y-%m-%d} by {gone.who}, since "
            f"it held excluded content ({'; '.join(gone.reasons)})."
            + (f" Its successor is {successor}." if successor else "")
        )
