"""The environment of a process that needs bitsandbytes or DeepSpeed, and two ranks on loopback.

The Makefile installs those two apart. PEFT and Accelerate import them wherever they can be found,
which slows every trainer, and bitsandbytes then asks the Hub for a kernel.
"""

import os
import subprocess
import sys
from pathlib import Path

from mm_assets_tests.kit.servers import free_port, require

ROOT = Path(__file__).parents[2]
BESIDE = ROOT / ".venv/beside"


def environment():
    require((BESIDE / "ready").exists(), "The folder of bitsandbytes and DeepSpeed")
    paths = [ROOT, *BESIDE.glob("lib/*/site-packages")]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}


def on_two_ranks(module, *arguments, **variables):
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=ROOT,
            env=os.environ | shared | variables | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
