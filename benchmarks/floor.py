"""Tries model types under transformers 5.19: pictures with each cut, and clips."""

import argparse
import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import transformers

from mm_assets.encoders.forward.floor import FROM_5_19
from mm_assets.errors import ModelError
from mm_assets_tests.kit.clip_trial import ClipTrial, Rejected
from mm_assets_tests.kit.floor import faults_under_the_floor, prepare
from mm_assets_tests.kit.tiny import write_tiny
from mm_assets_tests.kit.trial import ROWS, Trial

TRIALS = {
    "pictures": partial(Trial, rows=ROWS),
    "tower": partial(Trial, rows=ROWS, cut="tower"),
    "clips": ClipTrial,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.floor", description=__doc__)
    parser.add_argument("types", nargs="*", default=FROM_5_19)
    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as top:
        folders = []
        for model_type in parser.parse_args().types:
            model = write_tiny(model_type, Path(top, model_type))
            for name, trial in TRIALS.items():
                with suppress(ModelError, Rejected):  # No such cache can be built.
                    folders.append(prepare(trial(Path(top, f"{model_type} {name}"), model)))
        faults = faults_under_the_floor(folders)
    for folder, fault in zip(folders, faults, strict=True):
        print(f"{folder.name}: {fault or 'works'}")
    raise SystemExit(any(faults))


if __name__ == "__main__":
    main()
