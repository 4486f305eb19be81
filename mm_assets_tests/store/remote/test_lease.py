import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mm_assets.errors import StoreError
from mm_assets.io.s3 import S3Bucket
from mm_assets.store.files import lease
from mm_assets.store.store import Store
from mm_assets_tests.kit.chores import wait_until


def lock(url, holder, timeout=0, on_wait=lambda holder: None):
    return Store(url).files.lock(holder, timeout, on_wait)


@pytest.fixture
def stalled(monkeypatch):
    """Leases last a second, and no holder's heart beats."""
    monkeypatch.setattr(lease, "SECONDS", 1.0)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.1)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)


def test_a_lease_names_its_holder_and_is_free_once_given_back(s3_url):
    files, told = Store(s3_url).files, []
    assert files.lock_holder() is None
    with lock(s3_url, "first"):
        assert files.lock_holder() == "first"
        with pytest.raises(StoreError, match="held by first"), lock(s3_url, "x", 0, told.append):
            pass
    assert told == ["first"]
    assert files.lock_holder() is None
    with lock(s3_url, "second"):
        assert files.lock_holder() == "second"


def test_contenders_never_overlap(s3_url, monkeypatch):
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.02)

    Store(s3_url).mark()

    def add_one(number):
        store = Store(s3_url)
        with store.files.lock(str(number), 60, lambda holder: None):
            store.files.write("count", b"%d" % (int(store.read("count") or 0) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(8)))
    assert Store(s3_url).read("count") == b"8"


@pytest.mark.slow
def test_a_heartbeat_outlasts_the_expiry_whatever_a_waiters_clock_says(s3_url, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 6.0)
    tomorrow = {**vars(time), "time": lambda: time.time() + 86400}
    with lock(s3_url, "first"):
        monkeypatch.setattr(lease, "time", SimpleNamespace(**tomorrow))
        with pytest.raises(StoreError, match="held by first"), lock(s3_url, "second", 7):
            pass


@pytest.mark.slow
def test_a_killed_holder_is_waited_out(s3_url):
    script = f"""
from mm_assets.store.files import lease
from mm_assets.store import store
lease.SECONDS = 2.0
with store.Store({s3_url!r}).files.lock("doomed", 0, print):
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline()
        # So short a lease may run out while its first beat connects.
        assert wait_until(Store(s3_url).files.lock_holder) == "doomed"
        holder.kill()
    with lock(s3_url, "next", 3):
        assert Store(s3_url).files.lock_holder() == "next"


def test_a_lease_expires_on_a_server_that_tells_no_time(s3_url, stalled, monkeypatch):
    monkeypatch.setattr(S3Bucket, "age", lambda *_: None)
    with lock(s3_url, "first"), lock(s3_url, "second", 30):
        assert Store(s3_url).files.lock_holder() == "second"


def test_a_holder_that_lost_its_lease_changes_nothing(s3_url, stalled, monkeypatch):
    first, second = Store(s3_url), Store(s3_url)
    first.files.write("data/kept", b"")
    with first.files.lock("first", 0, print):
        time.sleep(1)
        monkeypatch.setattr(lease, "SECONDS", 60.0)
        taken = second.files.lock("second", 30, lambda holder: None)
        taken.__enter__()
        for change in (
            lambda: first.files.delete("data/kept"),
            lambda: first.files.swap("current", None, b"first"),
            lambda: first.files.write("releases/first", b""),
        ):
            with pytest.raises(StoreError, match="was lost to second"):
                change()
    assert second.files.lock_holder() == "second"
    assert [second.read(n) for n in ("data/kept", "current", "releases/first")] == [b"", None, None]
    taken.__exit__(None, None, None)


def test_an_expired_lease_that_nobody_took_goes_on(s3_url, stalled):
    files = Store(s3_url).files
    with files.lock("first", 0, print):
        while files.lock_holder():
            time.sleep(0.1)
        assert files.swap("current", None, b"first")


def test_a_beat_that_landed_and_lost_its_answer_keeps_the_lease(s3_url):
    files = Store(s3_url).files
    with files.lock("build", 0, print):
        Store(s3_url).files.write(lease.NAME, files.read(lease.NAME) + b" ")
        files.write("current", b"new")
    assert (files.read("current"), files.lock_holder()) == (b"new", None)


def test_a_server_that_refuses_every_renewal_is_an_error_and_not_a_loop(s3_url, monkeypatch):
    files = Store(s3_url).files
    with files.lock("build", 0, print):
        monkeypatch.setattr(S3Bucket, "swap", lambda *arguments: False)
        with pytest.raises(StoreError, match="refused to renew"):
            files.write("current", b"")
