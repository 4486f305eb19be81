import errno
import time

import httpx2
import pytest

from mm_assets.io.retries import PAUSES, describe, retrying


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


def failing(*errors):
    left = list(errors)

    def action():
        if left:
            raise left.pop(0)
        return "done"

    return action


def from_s3(code, status, headers=None):
    translate = pytest.importorskip("s3fs.errors").translate_boto_error
    metadata = {"HTTPStatusCode": status, "HTTPHeaders": headers or {}}
    answer = {"Error": {"Code": code}, "ResponseMetadata": metadata}
    return translate(pytest.importorskip("botocore.exceptions").ClientError(answer, "GetObject"))


def test_broken_connections_are_tried_again(pauses):
    action = failing(ConnectionResetError(), TimeoutError(), httpx2.RemoteProtocolError("cut"))
    assert retrying(action, "reading") == "done"
    assert len(pauses) == 3


def test_s3_is_asked_again_only_where_it_may_answer_otherwise(pauses):
    action = failing(from_s3("SlowDown", 503), from_s3("InternalError", 500))
    assert retrying(action, "reading") == "done"
    for code, status in [("NoSuchKey", 404), ("AccessDenied", 403), ("PreconditionFailed", 412)]:
        with pytest.raises(OSError, match=code):
            retrying(failing(from_s3(code, status)), "reading")
    assert len(pauses) == 2


def test_a_bucket_that_asks_for_a_longer_pause_gets_up_to_a_minute(pauses):
    errors = [from_s3("SlowDown", 429, {"retry-after": wait}) for wait in ("20", "9000")]
    assert retrying(failing(*errors), "reading") == "done"
    assert pauses == [20, 60]


@pytest.mark.parametrize("error", [KeyError("bug"), OSError(errno.ENOSPC, "full")])
def test_other_errors_pass_at_once(error):
    with pytest.raises(type(error)):
        retrying(failing(error), "writing")


def test_retries_end_with_the_last_error_and_log_no_secret(pauses, caplog):
    error = ConnectionError("lost 'https://me:secret@host/key?Signature=secret'")
    with pytest.raises(ConnectionError):
        retrying(failing(*[error] * 100), "reading")
    assert len(pauses) == len(PAUSES)
    assert "https://host/key" in caplog.text
    assert "secret" not in caplog.text


def test_a_key_that_a_server_echoes_is_hidden(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUPACCESSKEY")
    assert describe(OSError("no such key MADEUPACCESSKEY")) == "no such key ***"
