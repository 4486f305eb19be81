# ruff: noqa: F811
import time
import traceback

import numpy as np
import pytest

from mm_assets.errors import ShardError, SourceError
from mm_assets_tests.kit.corpus import write_graph_shard, write_lines, write_shard, zebra_row
from mm_assets_tests.kit.dataset_hub import SIGNATURE, hub  # noqa: F401
from mm_assets_tests.kit.validation import open_source, results

ROWS = [zebra_row(seed, reasoning=9 + seed, size=(8, 8)) for seed in range(3)]
URL, PATH = "hf://datasets/lab/zebra", "Chess & Go #1/1.parquet"


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "source" / PATH, ROWS)
    return tmp_path / "source"


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


def test_a_dataset_and_its_overlay_give_what_a_folder_gives(hub, folder, tmp_path):
    write_graph_shard(folder, tmp_path / "overlay", ROWS)
    write_lines(folder / "Maze" / "1.jsonl", [zebra_row()])
    hub.publish("lab/zebra", folder)
    hub.publish("lab/graph", tmp_path / "overlay")
    expected = results(folder, overlay=str(tmp_path / "overlay"))
    assert results(URL, overlay="hf://datasets/lab/graph") == expected
    assert open_source(URL).inspect(PATH) == open_source(folder).inspect(PATH)


def test_a_url_may_name_a_revision_a_folder_or_a_file(hub, folder):
    write_shard(folder / "more" / "data" / "1.parquet", ROWS)
    commit = hub.publish("lab/zebra", folder, "refs/convert/parquet")
    url = f"{URL}@refs/convert/parquet"

    def paths(location, **settings):
        return [shard.path for shard in open_source(location, **settings).shards()]

    assert paths(f"{url}/more/") == ["data/1.parquet"]
    assert paths(url, overlay=f"{url}/more") == [PATH]
    assert open_source(f"{url}/{PATH}").inspect("1.parquet").rows == 3
    assert open_source(f"{url}/more").pinned() == {"source": f"{URL}@{commit}/more"}


def test_a_source_keeps_its_commit_while_the_branch_moves(hub, folder):
    commit = hub.publish("lab/zebra", folder)
    source = open_source(URL)
    assert source.pinned() == {"source": f"{URL}@{commit}"}
    write_shard(folder / PATH, ROWS[:1])
    hub.publish("lab/zebra", folder)
    facts = source.inspect(PATH)
    assert len(list(open_source(source.pinned()["source"]).rows(facts, None))) == 3
    with pytest.raises(ShardError, match="changed"):
        next(open_source(URL).rows(facts, None))


def test_planning_downloads_a_footer_once_and_rows_come_in_large_reads(hub, folder, tmp_path):
    noise = np.random.default_rng(0)
    rows = [zebra_row(problem=0, reasoning=[noise.bytes(200_000)]) for _ in range(50)]
    write_shard(folder / PATH, rows, row_group_size=5)
    hub.publish("lab/zebra", folder)
    source = open_source(URL, tmp_path / "memo")
    facts = source.inspect(PATH)
    assert hub.bytes_sent < facts.size / 100

    hub.requests.clear()
    assert open_source(source.pinned()["source"], tmp_path / "memo").inspect(PATH) == facts
    assert hub.requests == []

    pictures = [row.image_bytes("reasoning_image_1") for row in source.rows(facts, None)]
    assert pictures == [row["reasoning_image_1"]["bytes"] for row in rows]
    assert sum(path.startswith("/download") for path in hub.requests) == 2


def test_a_rate_limit_is_waited_out_and_a_cut_download_is_repeated(hub, folder, pauses):
    hub.publish("lab/zebra", folder)
    hub.mishaps = [429, "cut", 503]
    assert results(URL) == results(folder)
    assert 7 <= pauses[0] <= 8


def test_every_request_waits_as_retry_after_says(hub, folder, pauses):
    write_shard(folder / "Maze" / "2.parquet", ROWS)
    hub.publish("lab/zebra", folder)
    hub.limits = [{"Retry-After": "90"}, None, None] * 100
    assert results(URL) == results(folder)
    assert set(pauses) == {90}
    limited = hub.requests[::3]
    assert all(any(kind in path for path in limited) for kind in ("revision", "tree", "resolve"))


def test_a_rate_limit_that_lasts_too_long_is_named_at_once(hub, folder, pauses):
    hub.publish("lab/zebra", folder)
    hub.limits = [{"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}]
    with pytest.raises(SourceError, match=r"429.*HF_TOKEN"):
        open_source(URL).shards()
    assert pauses == []


def test_retries_end_and_the_failure_holds_no_signed_url(hub, folder, pauses):
    hub.publish("lab/zebra", folder)
    hub.mishaps = [503] * 100
    with pytest.raises(ShardError, match=r"1\.parquet cannot be read.*503") as failure:
        results(URL)
    assert len(pauses) < 10
    assert SIGNATURE not in "".join(traceback.format_exception(failure.value))


def test_a_private_dataset_needs_its_token(hub, folder, monkeypatch):
    hub.publish("lab/zebra", folder)
    hub.token = "hf_made_up"
    with pytest.raises(SourceError, match=r"answered 401.*HF_TOKEN"):
        open_source(URL).shards()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert len(results(URL)) == 3


@pytest.mark.parametrize(
    ("url", "message"), [("hf://lab/zebra", "names no dataset"), (f"{URL}@typo", "answered 404")]
)
def test_a_wrong_url_says_so(hub, url, message):
    with pytest.raises(SourceError, match=message):
        open_source(url).pinned()


def test_paths_that_a_footer_hides_fail_the_shard_rather_than_go_untracked(hub, folder):
    cells = [ROWS[0]["problem_image_1"], {"path": "a.png"}]
    write_shard(folder / PATH, [ROWS[0] | {"problem_image_1": cell} for cell in cells])
    hub.publish("lab/zebra", folder)
    with pytest.raises(ShardError, match="mixes embedded images with paths"):
        results(URL)
