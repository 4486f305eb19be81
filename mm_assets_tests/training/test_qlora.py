import os
import subprocess
import sys
from pathlib import Path

import pytest

from mm_assets_tests.kit import beside


@pytest.mark.slow
def test_qlora(tmp_path):
    checks = Path(__file__).with_name("qlora_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", checks, f"--basetemp={tmp_path / 'inner'}"]
    subprocess.run(command, cwd=beside.ROOT, env=os.environ | beside.environment(), check=True)
