"""Under `torchrun`, the first rank to call `build` builds, and the others wait for its result.

They meet in the launcher's key-value store. A process group would not do: it may not exist yet, its
barrier times out during a long build, and it hangs if a script calls `build` on only some ranks.
"""

import json
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from mm_assets import errors
from mm_assets.io.digests import digest_json
from mm_assets.settings import Settings
from mm_assets.store.releases import release_ids
from mm_assets.store.store import Store

_PAUSE_SECONDS = 0.2
_calls = Counter[str]()
"""A rank's n-th call with some settings is the same call as every other rank's n-th."""


def on_one_rank(run: Callable[[], dict[str, Any]], settings: Settings) -> dict[str, Any]:
    if (board := _launchers_store()) is None:
        return run()
    # Ranks often differ in their device alone.
    _calls[call := digest_json(settings.model_dump(exclude={"device"}))] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"mm_assets/{restarts}/{call}/{_calls[call]}"
    result = _once(board, key, run)
    store = Store(settings.store)
    if store.exists() and result["release"] in (None, *release_ids(store)):
        return result
    # The store lies on another machine's own disk, so this machine needs one too.
    return _once(board, f"{key}/{socket.gethostname()}", run)


def _launchers_store() -> Any:
    """None with one rank, or with a launcher that has none. The store's lock then gives turns."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "MASTER_PORT" not in os.environ:
        return None
    loaded = sys.modules.get("torch.distributed")
    if loaded and loaded.is_available() and loaded.is_initialized():
        return loaded.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore

    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)


def _once(board: Any, key: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if board.add(f"{key}/arrived", 1) == 1:
        try:
            result = run()
        except BaseException as error:
            kinds = (kind.__name__ for kind in type(error).__mro__)
            kind = next((name for name in kinds if hasattr(errors, name)), None)
            message = str(error) if kind else f"Rank {os.environ.get('RANK')} built, and {error!r}."
            board.set(key, json.dumps({"error": [kind or "WorkerError", message]}))
            raise
        board.set(key, json.dumps({"result": result}))
        return result
    while not board.check([key]):
        time.sleep(_PAUSE_SECONDS)
    told = json.loads(board.get(key))
    if "error" in told:
        kind, message = told["error"]
        raise getattr(errors, kind)(message)
    return told["result"]
