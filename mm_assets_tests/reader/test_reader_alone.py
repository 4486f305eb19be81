"""The reader in a trainer's environment, with only the dependencies that the manual lists."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

MANUAL = Path(__file__).parents[2] / "docs/training.md"
SCRIPT = """
import sys
store, model, *absent = sys.argv[1:]
sys.modules.update({name: None for name in absent if name not in sys.modules})
from mm_assets import *
cache = open_cache(store, "train")
cache.verify(tokenizer=model, model=model)
sampler = TokenBudgetSampler(cache.lengths, 999)
loader = ResumableLoader(cache, sampler, collate_fn=lambda items: collate(items, 0))
assert sum(len(batch["sample_ids"]) for batch, _ in loader) == len(cache.manifest) > 0
print(*(name for name, module in sys.modules.items() if module))
"""


def with_requirements(names):
    found, waiting = set(), [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        if (name := canonicalize_name(wanted.name)) not in found:
            found.add(name)
            for need in map(Requirement, metadata.requires(name) or ()):
                extras = ["", *wanted.extras]
                if not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras):
                    waiting.append(need)
    return found


def test_the_documented_dependencies_are_enough_and_all_are_used(built):
    (line,) = re.findall(r"^pip install (torch .*)$", MANUAL.read_text(), re.MULTILINE)
    listed = line.split()
    allowed = with_requirements(listed) | {"mm-assets"}
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
    ]
    assert {"dagster", "transformers", "PIL"} <= set(absent)
    command = [sys.executable, "-c", SCRIPT, built.store, built.model, *absent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(listed) <= set(done.stdout.split())
