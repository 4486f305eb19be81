"""What an asset gets that takes `cache_release` as an argument."""

import dagster as dg

from mm_assets.defs.namespace import Namespace
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store


class CacheRelease(dict[str, str]):
    """`open_cache` takes it in place of a store."""

    @property
    def store(self) -> str:
        return self["store"]

    @property
    def release(self) -> str:
        return self["release"]


class ReleaseHandover(dg.IOManager):
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        """The store has it already."""

    def load_input(self, context: dg.InputContext) -> CacheRelease:
        """The release that Dagster records as this run's input, or else the current one."""
        event = context.instance.get_latest_materialization_event(context.asset_key)
        if made := event and event.asset_materialization:
            return CacheRelease(
                {name: str(made.metadata[name].value) for name in ("store", "release")}
            )
        store = Store.existing(self._namespace.resolve({}).settings.store)
        return CacheRelease(store=store.location, release=find_id(store, None))
