"""A source, a model and a store in one folder, and two ways to build them."""

import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from mm_assets.building import build
from mm_assets.graph import run_steps
from mm_assets.pipeline.build import Build
from mm_assets.store.last_build import build_settings
from mm_assets_tests.kit.corpus import make_row, write_shard

COMMAND = [sys.executable, "-m", "mm_assets"]
CHESS_0, CHESS_1, MAZE = (
    "Chess/train-0.parquet",
    "Chess/train-1.parquet",
    "Maze & Co/train-0.parquet",
)


def command_after(code):
    """`COMMAND`, in a process that first runs `code`, and that hears Ctrl-C.

    A test run in the background would otherwise pass on its deafness to that.
    """
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.append({str(Path(__file__).parents[2])!r})
{code}
import mm_assets.__main__
"""
    return [sys.executable, "-c", script]


def run_command(*arguments, status=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=1200, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Project:
    def __init__(self, folder, model):
        self.folder = Path(folder)
        self.source, self.store, self.model = self.folder / "source", self.folder / "store", model
        self.rows = {}

    def with_shards(self):
        """Twelve good rows with two pictures each, none repeated, and one row with no answer."""
        self.write(CHESS_0, [make_row(seed) for seed in range(4)])
        self.write(CHESS_1, [*map(make_row, range(4, 8)), make_row(99, answer="")])
        self.write(MAZE, [make_row(seed) for seed in range(8, 12)])
        return self

    def write(self, shard, rows):
        self.rows[shard] = rows
        write_shard(self.source / shard, rows, row_group_size=3)

    def own_model(self):
        """Swaps the shared checkpoint for a copy that the test may change."""
        self.model = Path(shutil.copytree(self.model, self.folder / "model"))
        return self.model

    def settings(self, **changes):
        places = {"source": self.source, "store": self.store, "model": self.model}
        chosen = {**places, "device": "cpu", **changes}
        return {k: str(v) if isinstance(v, Path) else v for k, v in chosen.items()}

    def resolved(self, **changes):
        return build_settings(self.settings(**changes))

    def build(self, **changes):
        """As the command does, but Dagster is not told. Returns what `--json` prints."""
        return build(lambda: self.resolved(**changes), history=False)

    def run_steps(self, target, keys=None, **changes):
        """Makes one asset of some partitions, and what that needs. Returns the ended `Build`."""
        with Build(self.resolved(**changes), str(uuid.uuid4())) as running:
            list(run_steps(running, [target], keys))
        return running

    def options(self, **changes):
        return [f"--set={name}={value}" for name, value in self.settings(**changes).items()]

    def build_by_command(self, **changes):
        return json.loads(run_command("build", "--json", *self.options(**changes)).stdout)
