"""`pip install ./reader` in a trainer's old environment, which `make test-slow` sets up."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.client import view
from mm_assets_tests.kit.servers import require

ROOT = Path(__file__).parents[2]
OLDEST = ROOT / ".venv/oldest/bin/python"
KIT = ROOT / "mm_assets_tests/kit"
READING = """
import json, runpy, sys
from unittest.mock import patch
from mm_assets import *
client, store, model = sys.argv[1:]
cache = open_cache(store)
if cache[0]["visual_codes_dtype"] == "bits":  # Other models need a newer transformers.
    cache.verify(tokenizer=model, model=model)
with patch.object(type(cache), "images", return_value=[]):
    print(json.dumps(runpy.run_path(client)["view"](store)))
"""
THROUGH_WORKERS = """
import functools, json, runpy, sys, torch
from mm_assets import *
plain, cache = runpy.run_path(sys.argv[1])["plain"], open_cache(sys.argv[2], "all")
to_batch = functools.partial(collate, pad_token_id=cache.pad_token_id)
loader = torch.utils.data.DataLoader(cache, 3, collate_fn=to_batch, num_workers=1)
print(json.dumps(plain(list(loader)[0])))
"""
CHOOSING = """
import sys, mm_assets
cache = mm_assets.open_cache(sys.argv[1], "all")
for mask in (cache.manifest["score"] > 1, cache.manifest["note"].str.startswith("a")):
    print(*cache.select(mask).manifest["note"])
"""
ASKING_TOO_MUCH = """
import sys, types, transformers
from mm_assets import *
cache, general = (open_cache(store, "all") for store in sys.argv[1:])
model = types.SimpleNamespace(config=types.SimpleNamespace(model_type="qwen2_vl"))
for ask in (
    lambda: with_cache(transformers.PreTrainedModel),
    lambda: model_inputs(model, *collate([general[0]], 0)),
    lambda: general.verify(model=model),
    lambda: cache.verify(model="some/model"),
    lambda: cache.images(cache[0]),
):
    try:
        ask()
    except MMAssetsError as error:
        print(error)
"""


def run(*arguments, cwd):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [OLDEST, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The packages that installing the reader added, changed or removed."""
    require(OLDEST.exists(), "The oldest environment")
    folder = tmp_path_factory.mktemp("empty")
    run("-m", "pip", "uninstall", "--yes", "mm-assets-reader", cwd=folder)
    before = run("-m", "pip", "list", "--format=freeze", cwd=folder).split()
    run("-m", "pip", "install", ROOT / "reader", cwd=folder)
    return set(before) ^ set(run("-m", "pip", "list", "--format=freeze", cwd=folder).split())


def test_both_distributions_have_one_version():
    main, reader = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "reader")
    )
    assert reader["version"] == main["version"]


@pytest.mark.slow
def test_it_installs_nothing_but_itself(installed):
    assert [package.split("==")[0] for package in installed] == ["mm-assets-reader"]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["built", "taught"])
def test_it_reads_what_the_newest_libraries_read(installed, store, request, tmp_path):
    project = request.getfixturevalue(store)
    printed = run("-c", READING, KIT / "client.py", project.store, project.model, cwd=tmp_path)
    found, expected = json.loads(printed), json.loads(json.dumps(view(project.store)))
    assert found | {"picture_sizes": []} == expected | {"picture_sizes": []}
    printed = run("-c", THROUGH_WORKERS, KIT / "client.py", project.store, cwd=tmp_path)
    assert json.loads(printed) == expected["batch"]


@pytest.mark.slow
def test_the_manifest_chooses_samples(installed, tmp_path):
    rows = [said(f"{note}?", "So.", note=note, score=n) for n, note in enumerate(["ab", "c", "ad"])]
    (chats := Chats(tmp_path).write("rows.json", rows)).build()
    assert run("-c", CHOOSING, chats.store, cwd=tmp_path) == "ad\nab ad\n"


@pytest.mark.slow
def test_a_feature_that_needs_a_newer_library_says_so(installed, built, tiny, tmp_path):
    chats = Chats(tmp_path / "general", tiny("qwen2_vl"))
    chats.write("rows.json", [said("What?", "That.", images=["0.png"])]).build()
    printed = run("-c", ASKING_TOO_MUCH, built.store, chats.store, cwd=tmp_path)
    needed = re.findall(r"needs (\S+) \S+ or later, and \S+ is installed", printed)
    assert needed == [*["transformers"] * 3, "huggingface-hub", "pillow"]


@pytest.mark.slow
def test_uniar_losses_are_its_own_forwards_and_fall(installed, standin, tmp_path):
    if subprocess.run([OLDEST, "-c", "import uniar"], capture_output=True).returncode:
        pytest.skip("UniAR's package cannot be imported")
    rows = [
        said("<image>Draw the way.", "Here: <image> Done.", images=["0.png", "1.png"]),
        said("Count.", "1, 2, 3."),
        said("Draw a square.", "<image>", images=["2.png"]),
        said("<image>What is it?", "A maze.", images=["1.png"]),
        said("Draw two.", "<image> and <image>", images=["1.png", "0.png"]),
    ]
    chats = Chats(tmp_path, standin).write("rows.json", rows)
    chats.build(test_fraction=0, validation_fraction=0)
    run(KIT / "uniar_checks.py", chats.store, standin, "whole", cwd=tmp_path)
    options = [f"--store={chats.store}", "--model=whole", "--steps=30", "--rate=0.01"]
    printed = run(ROOT / "examples/finetune_uniar.py", *options, cwd=tmp_path)
    losses = np.array(re.findall(r"text (\S+) bits (\S+)", printed), float)
    assert (losses[-1] < losses[0] / 2).all()
