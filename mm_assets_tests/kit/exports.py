"""`mm-assets export` in the test's own process."""

import json

from typer.testing import CliRunner

from mm_assets import open_cache
from mm_assets.cli import app
from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.client import plain


def exported(store, destination, *options, status=0):
    """What `--json` prints, or else the error."""
    words = ["export", str(destination), "--store", str(store), "--json", *options]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return " ".join(done.output.split()) if status else json.loads(done.stdout)


def samples_of(cache):
    """Each in full, but for the place of the model."""
    samples = [plain(dict(item)) for item in cache]
    for sample in samples:
        sample["encoder_contract"] = json.loads(sample["encoder_contract"])
        del sample["encoder_contract"]["details"]["model"]
    return samples


def assert_same_samples(store, export, release=None):
    ours, theirs = open_cache(export, "all"), open_cache(store, "all", release)
    assert samples_of(ours) == samples_of(theirs)
    assert audit(str(export), drift=False).faults == ()
