"""Starting a server on loopback, waiting for it, and ending its process group."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

import pytest

HOST = "127.0.0.1"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_PORTS = range(12_000, 20_000)
"""Below those that the system hands out by itself, and those of a store's pages."""
_claims = []


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")
    return found


def free_port():
    """Stays this process's own while its server starts or is down: it holds that UDP port."""
    for port in _PORTS:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            claim = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind((HOST, port))
            socket.create_server((HOST, port)).close()
            _claims.append(stack.pop_all())
            return port
    raise OSError(f"No port in {_PORTS} is free.")


def answers(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def wait_for(condition, seconds=600, pause=0.5):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(pause)
    return value


@contextlib.contextmanager
def serving(command, port, **options):
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        wait_for(lambda: process.poll() is not None or answers(port))
        assert process.poll() is None
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(40)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def graphql(port, query):
    request = urllib.request.Request(
        f"http://{HOST}:{port}/graphql",
        json.dumps({"query": query}).encode(),
        {"Content-Type": "application/json"},
    )
    with _DIRECT.open(request, timeout=120) as response:
        answer = json.load(response)
    assert "errors" not in answer, answer
    return answer["data"]
