"""The Chromium on PATH, kept to loopback."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from mm_assets_tests.kit.servers import HOST, require

_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
]


def find_chromium():
    return require(shutil.which("chromium"), "chromium")


@contextlib.contextmanager
def launched(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
