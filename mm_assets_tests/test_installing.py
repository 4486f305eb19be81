"""The package as a user gets it: installed, and run far from the checkout."""

import json
import os
import signal
import site
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask_for_assets(port):
    query = json.dumps({"query": "{assetNodes {assetKey {path}}}"}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/graphql", query, {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.read().decode()
    except OSError:
        return ""


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works_in_an_empty_folder(tmp_path, origin):
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--no-deps", package)
    # Borrows the gigabytes of dependencies. A .pth file does not follow the editable install there.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    empty = tmp_path / "empty"
    empty.mkdir()
    where = run(environment / "bin/python", "-c", "import mm_assets as m; print(m)", cwd=empty)
    assert str(packages) in where

    command = environment / "bin/mm-assets"
    release = json.loads(run(command, "demo", "--json", cwd=empty))["release"]
    places = [f"--{name}=.mm-assets/demo/{name}" for name in ("source", "overlay", "model")]
    run(command, "init", *places, cwd=empty)
    assert json.loads(run(command, "build", "--json", cwd=empty))["release"] == release
    assert release in run(command, "audit", cwd=empty)
    run(command, "report", "--output", "page.html", cwd=empty)
    assert release in (empty / "page.html").read_text()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ui = subprocess.Popen([command, "ui", "--port", str(port)], cwd=empty)
    try:
        deadline = time.monotonic() + 180
        while "cache_release" not in ask_for_assets(port):
            assert ui.poll() is None
            assert time.monotonic() < deadline
            time.sleep(1)
    finally:
        os.kill(ui.pid, signal.SIGTERM)
        ui.wait(60)
