"""The package as a user gets it: installed, and run far from the checkout."""

import json
import site
import subprocess
import sys
from pathlib import Path

import pytest

from mm_assets_tests.kit.servers import free_port, graphql, serving, wait_for

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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

    port = free_port()
    with serving([command, "ui", "--port", port], port, cwd=empty):
        wait_for(lambda: "cache_release" in str(graphql(port, "{assetNodes {assetKey {path}}}")))
