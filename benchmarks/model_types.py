"""Tries every image-text model type in the installed transformers, and prints the manual's table.

A type works if, on a tiny random checkpoint, a cache gives the stock processor's ids and the
pixels' loss. Pictures and clips are tried apart.
"""

import argparse
import os
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from mm_assets.encoders.transformers.loading import model_class
from mm_assets.errors import ModelError
from mm_assets_tests.kit.clip_trial import ROWS, ClipTrial, Rejected
from mm_assets_tests.kit.tiny import MODEL_TYPES, write_tiny
from mm_assets_tests.kit.trial import Trial

WORKS, WITH_BOTH = 'Works, but not with `cut = "tower"`', "Works"


def verdicts(model_type: str, folder: Path, verbose: bool) -> tuple[str, str]:
    """On pictures, and on clips with the default cut."""
    pictures = _on_pictures(model_type, folder, verbose)
    if not pictures.startswith(WITH_BOTH):
        return pictures, "Not tried"
    try:
        return pictures, _on_clips(folder)
    except Exception as error:
        return pictures, f"FAULT: {error!r}"


def _on_clips(folder: Path) -> str:
    def refusal(name: str, rows: list) -> str | None:
        try:
            ClipTrial(folder / name, folder / "model", rows).require_equal()
        except Rejected as rejected:
            return rejected.args[1].split(" (")[0].rpartition(", as ")[2]
        except ModelError as error:
            return str(error).rpartition(" cannot be cached: ")[2].split(" (")[0].rstrip(".")
        return None

    if not (cause := refusal("clips", ROWS)):
        return WITH_BOTH
    if cause == "it has no video processor":
        return "Takes none"
    if "alone in a row" not in cause or (cause := refusal("alone", ROWS[:3])):
        return f"Refused: {cause}"
    return "Works, for a clip that is alone in its row"


def _on_pictures(model_type: str, folder: Path, verbose: bool) -> str:
    found, model = None, folder / "model"
    try:
        model_class(model_type, model, {})
        if model_type not in MODEL_TYPES:
            return "Not tried: no tiny checkpoint of it could be made that takes a conversation"
        write_tiny(model_type, model)
        for cut, outcome in (("projector", WORKS), ("tower", WITH_BOTH)):
            Trial(folder / cut, model, cut=cut).require_equal()
            found = outcome
    except ModelError as error:
        cause = str(error).replace(str(model), "it").removeprefix("it cannot be cached: ")
        if verbose:
            print(model_type, cause)
        return found or f"Refused: {cause.replace(model_type, 'it').split(' (')[0].rstrip('.')}"
    except Exception as error:
        return f"FAULT{' with the cut' * bool(found)}: {error!r}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.model_types", description=__doc__)
    parser.add_argument("types", nargs="*", default=MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    parser.add_argument("--verbose", action="store_true", help="Also say why a cut is refused.")
    options = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "0"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table = defaultdict(list)
    for model_type in sorted(options.types):
        with tempfile.TemporaryDirectory() as folder:
            table[verdicts(model_type, Path(folder), options.verbose)].append(f"`{model_type}`")
    print(f"| Under transformers {transformers.__version__} | Video | Count | `model_type` |")
    print("|---|---|---|---|")
    for both in sorted(table, key=lambda both: [(not t.startswith(WITH_BOTH), t) for t in both]):
        print(f"| {' | '.join(both)} | {len(table[both])} | {', '.join(table[both])} |")
    raise SystemExit(any(outcome.startswith("FAULT") for both in table for outcome in both))


if __name__ == "__main__":
    main()
