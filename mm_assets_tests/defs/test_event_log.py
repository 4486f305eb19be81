"""Keeping the event log open leans on Dagster's private parts, which any release may change."""

import dagster as dg
from dagster._core.storage.event_log.sqlite import sqlite_event_log as sqlite

from mm_assets.defs.history.connections import open_event_log


def test_each_event_is_committed_at_once_and_the_log_is_not_opened_again(tmp_path, monkeypatch):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    with (
        dg.DagsterInstance.from_config(str(tmp_path)) as ours,
        dg.DagsterInstance.from_config(str(tmp_path)) as other,
    ):
        with open_event_log(ours):
            ours.report_runless_asset_event(dg.AssetMaterialization("first"))
            with monkeypatch.context() as patch:
                patch.delattr(sqlite, "create_engine")
                ours.report_runless_asset_event(dg.AssetMaterialization("second"))
            assert other.get_latest_materialization_event(dg.AssetKey("second"))
        ours.report_runless_asset_event(dg.AssetMaterialization("third"))
        assert len(other.all_asset_keys()) == 3
