"""The run, host and library versions that a receipt records."""

import socket
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from platform import python_version

from mm_assets.store.receipts import RunInfo

_LIBRARIES = (
    "av",
    "mm-assets",
    "pillow",
    "pyarrow",
    "tokenizers",
    "torch",
    "torchvision",
    "transformers",
)


@cache
def library_versions() -> dict[str, str]:
    return {"python": python_version(), **{name: version(name) for name in _LIBRARIES}}


def run_info(run_id: str, seconds: float, device: str = "cpu") -> RunInfo:
    return RunInfo(
        run_id=run_id,
        finished_at=datetime.now(UTC),
        seconds=round(seconds, 3),
        host=socket.gethostname(),
        device=device,
        versions=library_versions(),
    )
