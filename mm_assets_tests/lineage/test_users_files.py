"""No command writes in a folder that is no store, or deletes a user's file in one that is."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.defs.namespace import Namespace
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said

DIGEST = "0" * 64
ON_A_STORE = [
    "gc --apply",
    "purge --apply",
    f"exclude --image {DIGEST} --reason why",
    "exclude --list",
    "pin name",
    "rollback current",
    "audit",
    "report",
    "card",
    "releases",
    "show 00",
    "trace 00",
    "diff current",
    "ui --pages-only",
]


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run(command, *more):
    return CliRunner().invoke(app, [*command.split(), *map(str, more)])


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Chats(tmp_path).write("a.json", [said("What?", "That.", images=["2.png"])])


@pytest.mark.parametrize(
    "files",
    [
        {"receipts/r1.jpg": "a receipt", "scratch/drafts/paper.tex": "a paper"},
        {"scratch/drafts/paper.tex": "a paper"},
        {"store.json": '{"name": "Corner shop"}'},
        {"store.json": '{"format": 2, "opens": "09:00"}', "receipts/may.json": "{}"},
        {"store.json": '{"format": true}'},
        {"store.json": ""},
        {"dagster/assets.py": "import dagster"},
        {"demo/source/rows.json": "[]"},
    ],
    ids=" ".join,
)
def test_no_command_touches_a_folder_of_other_files(chats, files):
    put(chats.store, files)
    before = everything(chats.folder)
    results = [run(command, "--store", chats.store) for command in (*ON_A_STORE, "demo", "init")]
    results += [run(command, *chats.options()) for command in ("plan", "build", "ui")]
    for result in results:
        assert (result.exit_code, "is not a store" in result.output) == (1, True), result.output
    with pytest.raises(StoreError, match="is not a store"):
        Namespace().resolve({"store": str(chats.store)})
    assert everything(chats.folder) == before


def test_a_mistyped_store_is_not_made(chats):
    for command in ON_A_STORE:
        result = run(command, "--store", "typo")
        assert (result.exit_code, "There is no store" in result.output) == (1, True), command
    assert not (chats.folder / "typo").exists()


def test_a_new_volume_a_plan_and_dagsters_own_files_do_not_stand_in_a_builds_way(chats):
    left = [".DS_Store", "dagster/history/runs.db", f"scratch/drafts/{'a' * 32}"]
    put(chats.store, dict.fromkeys(left, ""))
    for name in ("lost+found", ".ipynb_checkpoints"):
        (chats.store / name).mkdir()
    assert run("plan", *chats.options()).exit_code == 0
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: chats.build(), range(2))
    assert first["release"] == second["release"] == open_cache(chats.store).release


def test_a_damaged_marker_stops_every_write_until_it_is_mended(built):
    (built.store / "store.json").unlink()
    shutil.rmtree(built.store / "scratch")
    before = everything(built.store)
    for command in set(ON_A_STORE) - {"audit"}:
        assert '{"format": 3}' in " ".join(run(command, "--store", built.store).output.split())
    assert run("plan", *built.options()).exit_code == 0
    assert [fault.name for fault in audit(str(built.store)).faults] == ["store.json"]
    assert everything(built.store) == before
    put(built.store, {"store.json": '{"name": "Corner shop"}'})
    with pytest.raises(StoreError, match=r"store\.json that is not ours"):
        built.build()
    (built.store / "store.json").write_bytes(b'{"format": 2}\r\n')
    assert len(open_cache(built.store)) == 6


def test_a_users_files_inside_a_store_outlast_build_gc_and_purge(built):
    first = open_cache(built.store).release
    folders = [
        *("receipts", "receipts/validated_rows", "data/encoded_cache", "releases", "withdrawn"),
        *("rollbacks", "exclusions/entries", "scratch", "scratch/drafts", "scratch/drafts/mine"),
        *(
            "scratch/memo",
            "scratch/opened",
            "references/encoded_cache",
            "scratch/reports",
            f"scratch/reports/{first}",
        ),
    ]
    names = ("notes.json", "page.html", "photo.jpg")
    files = {f"{folder}/{name}": "mine" for folder in folders for name in names}
    put(built.store, files)
    exclude(str(built.store), [], [open_cache(built.store)[0]["sample_id"]], "Asked for")
    built.build()
    assert collect(str(built.store), 0, apply=True, grace_hours=0).removed_releases == [first]
    assert purge(str(built.store), apply=True).withdrawn
    assert run("releases", "--store", built.store).exit_code == 0
    assert {name: (built.store / name).read_text() for name in files} == files
    report = audit(str(built.store), drift=False)
    assert (report.faults, report.excluded.files) == ((), [])


@pytest.mark.parametrize(
    ("command", "name"), [("report", "report.html"), ("card", "card/croissant.json")]
)
def test_a_default_output_replaces_only_our_own(built, command, name):
    for _ in range(2):
        assert run(command, "--store", built.store).exit_code == 0
    put(built.folder, {name: "mine"})
    assert run(command, "--store", built.store).exit_code == 2
    assert (built.folder / name).read_text() == "mine"


@pytest.mark.slow
def test_a_prefix_that_holds_other_objects_is_no_store(chats, s3_url):
    Store(s3_url).files.write("receipts/r1.jpg", b"a receipt")
    with pytest.raises(StoreError, match="is not a store"):
        chats.build(store=s3_url)
