"""A real Dask scheduler and worker processes, with every socket on loopback.

Dask listens on all interfaces unless it is given a host, its HTTP servers do so even without a
dashboard, and a scheduler without a host finds its own address by a route to the internet.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from mm_assets_tests.kit.chores import wait_until

HOST = "127.0.0.1"
_LOOPBACK = ["--host", HOST, "--dashboard-address", f"{HOST}:0", "--no-dashboard"]
_ROOT = str(Path(__file__).parents[2])


class Cluster:
    def __init__(self, folder):
        import distributed

        self._folder = Path(folder)
        self.workers = {}
        # Any import of mm_assets by the scheduler fails, as on a machine that has only Dask.
        (self._folder / "bare").mkdir()
        (self._folder / "bare/mm_assets.py").write_text("raise ImportError('not installed')\n")
        file = self._folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", ["dask_scheduler", "--port=0", f"--scheduler-file={file}"], self.bare
        )
        try:
            wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
            self.address = json.loads(file.read_text())["address"]
            self.client = distributed.Client(self.address, set_as_default=False)
        except BaseException:
            self.scheduler.kill()
            raise

    @property
    def bare(self):
        """A folder that, first on a process's path, hides mm_assets from it."""
        return self._folder / "bare"

    def add(self, *names, gpu=True, threads=1, first_on_path=None, environment=None):
        for name in names:
            options = [f"--name={name}", f"--nthreads={threads}", "--no-nanny", "--memory-limit=0"]
            options += [f"--local-directory={self._folder}", *["--resources=GPU=1"] * gpu]
            arguments = ["dask_worker", self.address, *options]
            self.workers[name] = self._start(name, arguments, first_on_path, environment)
        wait_until(lambda: set(names) <= self.addresses().keys())

    def kill(self, *names):
        for name in names:
            process = self.workers.pop(name)
            process.kill()
            process.wait()
        wait_until(lambda: not set(names) & self.addresses().keys())

    def addresses(self):
        found = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return {w["name"]: address for address, w in found.items() if w["status"] == "running"}

    def close(self):
        self.client.close()
        for process in [*self.workers.values(), self.scheduler]:
            process.kill()
            process.wait()

    def _start(self, name, arguments, first_on_path=None, environment=None):
        program, *options = arguments
        path = os.pathsep.join(map(str, filter(None, [first_on_path, _ROOT])))
        own = {"TMPDIR": str(self._folder)}  # Where devices are leased.
        with (self._folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.{program}", *options, *_LOOPBACK],
                cwd=self._folder,
                env={**os.environ, "PYTHONPATH": path, **own, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
