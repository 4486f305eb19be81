"""Where a checkpoint's files lie: the interface, and a local folder."""

import os
import re
from pathlib import Path
from typing import Any, Protocol

from mm_assets.checkpoints.weights import shapes_in
from mm_assets.errors import ModelError
from mm_assets.io.digests import settled_stamp, stamp

UNVERSIONED = "unversioned"
COMMIT = re.compile(r"[0-9a-f]{40}")

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "model.safetensors.index.json",
)
"""With the safetensors files, all that is ever read from a checkpoint."""
ADAPTER_CONFIG = "adapter_config.json"


def is_read(name: str) -> bool:
    return name.rpartition("/")[2] in (*TEXT_FILES, ADAPTER_CONFIG) or name.endswith(".safetensors")


class CheckpointFiles(Protocol):
    """One version of a checkpoint's files. Names are relative, with `/`."""

    @property
    def location(self) -> str: ...

    @property
    def revision(self) -> str: ...

    def has(self, name: str) -> bool: ...

    def is_on_disk(self, name: str) -> bool: ...

    def path(self, name: str) -> Path:
        """Fetches the file if it must."""

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """From a safetensors file's header, without fetching the rest."""

    def state(self, subfolder: str = "") -> Any:
        """JSON that differs whenever the files in that folder may."""

    def require_unchanged(self) -> None: ...


class CheckpointFolder:
    """Holds each subfolder to what it was when first looked at."""

    def __init__(self, folder: Path) -> None:
        self._root = Path(os.path.abspath(folder))
        self._stamps: dict[str, dict[str, str]] = {}
        self.location = str(self._root)
        in_hub_cache = self._root.parent.name == "snapshots" and COMMIT.fullmatch(self._root.name)
        self.revision = self._root.name if in_hub_cache else UNVERSIONED

    def has(self, name: str) -> bool:
        subfolder, _, base = name.rpartition("/")
        return base in self._first_stamps(subfolder)

    def is_on_disk(self, name: str) -> bool:
        return self.has(name)

    def path(self, name: str) -> Path:
        return self._root / name

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return shapes_in(self.path(name))

    def state(self, subfolder: str = "") -> Any:
        return [self.location, subfolder, self._first_stamps(subfolder)]

    def require_unchanged(self) -> None:
        for subfolder, before in self._stamps.copy().items():
            now = {path.name: stamp(path) for path in self._files(subfolder)}
            if changed := sorted(name for name, _ in before.items() ^ now.items()):
                raise ModelError(
                    f"{self._root / subfolder / changed[0]} changed while the checkpoint was in "
                    "use. Let it finish being written, then build again."
                )

    def changed_at(self, subfolder: str = "") -> float:
        # The change time, since a copy may keep an old modification time.
        return max((path.stat().st_ctime for path in self._files(subfolder)), default=0.0)

    def _first_stamps(self, subfolder: str) -> dict[str, str]:
        if subfolder not in self._stamps:
            stamps = {path.name: settled_stamp(path) for path in self._files(subfolder)}
            self._stamps.setdefault(subfolder, stamps)  # Another thread may have been first.
        return self._stamps[subfolder]

    def _files(self, subfolder: str) -> list[Path]:
        paths = (self._root / subfolder).glob("*")
        return sorted(path for path in paths if is_read(path.name) and path.is_file())
