import multiprocessing
import os
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mm_assets.errors import StoreError
from mm_assets.io import bucket, s3
from mm_assets.io.digests import digest_bytes
from mm_assets.io.remote import RemoteFolder
from mm_assets.io.s3 import S3Bucket
from mm_assets.store.records import Damaged
from mm_assets.store.store import Store
from mm_assets_tests.kit.s3 import HOST


def keep(store, data):
    store.mark()
    with store.temporary() as temporary:
        temporary.write_bytes(data)
        return store.keep("stage", temporary, ".bin")


@pytest.fixture
def environment(s3_url, monkeypatch):
    import s3fs

    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        if "AWS_ENDPOINT_URL" in values:
            monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
        s3fs.S3FileSystem.clear_instance_cache()

    return change


@pytest.mark.parametrize("remote", [False, True])
def test_a_bucket_behaves_as_a_folder_does(remote, s3_url, tmp_path):
    files = Store(s3_url if remote else tmp_path / "store").files
    for name in ("a/b & c/2", "a/1", "ab/3"):
        files.write(name, b"hello")
    files.write("a/empty", b"")

    assert [files.read("a/1", *span) for span in [(), (1,), (1, 2), (3, 9), (9, 2), (2, 0)]] == [
        *(b"hello", b"ello", b"el", b"lo", b"", b"")
    ]
    sizes = {name: entry.size for name, entry in files.list("a").items()}
    assert list(sizes.items()) == [("a/1", 5), ("a/b & c/2", 5), ("a/empty", 0)]
    assert files.digest("a/empty") == digest_bytes(b"")
    files.delete("a/1")
    files.delete("a/1")
    assert "a/1" not in files.list("a")
    assert files.list("none") == {}
    assert files.digest("a/1") is None
    with pytest.raises(FileNotFoundError):
        files.read("a/1")
    swaps = [(b"x", b"1"), (None, b"1"), (None, b"2"), (b"0", b"2"), (b"1", b"2")]
    assert [files.swap("current", *swap) for swap in swaps] == [False, True, False, False, True]


def test_a_listing_of_many_pages_is_whole(s3_url, monkeypatch):
    files = Store(s3_url).files
    names = [f"many/{number}" for number in range(5)]
    for name in names:
        files.write(name, b"x")
    client = files._bucket._client
    listing = client.call_s3
    monkeypatch.setattr(client, "call_s3", lambda *a, **query: listing(*a, **query, MaxKeys=2))
    assert list(files.list("many")) == names


def test_a_source_lists_only_the_folder_that_its_pictures_share(s3_url, s3_server, monkeypatch):
    s3_server.files().pipe({f"{s3_url}/{path}": b"x" for path in ("a/b/1", "a/bc/2", "d/3")})
    source, listed, listing = RemoteFolder(s3_url), [], S3Bucket.list
    monkeypatch.setattr(S3Bucket, "list", lambda self, at: listed.append(at) or listing(self, at))

    for paths in ([], ["a/b/1"], ["a/b/1", "a/bc/2", "a/b/absent"], ["a/b/1", "d/3"]):
        assert source.pictures("", iter(paths)) == {path: source.entry(path) for path in paths}
    assert listed == ["a/b", "a", ""]


@pytest.mark.parametrize("expected", [None, b"old"])
def test_one_of_many_racing_swaps_wins(s3_url, expected):
    files = Store(s3_url).files
    if expected:
        files.write("current", expected)
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda n: files.swap("current", expected, b"%d" % n), range(4)))
    assert sum(won) == 1
    assert files.read("current") == b"%d" % won.index(True)


@pytest.mark.parametrize("expected", [None, b"old"])
def test_a_swap_that_landed_and_lost_its_answer_has_won(s3_url, monkeypatch, expected):
    files, call, lost = Store(s3_url).files, S3Bucket._call, []
    if expected:
        files.write("current", expected)

    def forgetful(self, method, name, **more):
        answer = call(self, method, name, **more)
        if (method, name) == ("put_object", "current") and not lost:
            lost.append(answer)
            raise ConnectionResetError
        return answer

    monkeypatch.setattr(S3Bucket, "_call", forgetful)
    assert files.swap("current", expected, b"new")
    assert lost
    assert files.read("current") == b"new"


@pytest.mark.parametrize("lost", ["UploadPart", "CompleteMultipartUpload"])
def test_a_large_upload_outlasts_a_lost_answer(s3_url, tmp_path, monkeypatch, lost):
    from aiobotocore.httpsession import AIOHTTPSession
    from botocore.exceptions import ConnectionClosedError

    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (path := tmp_path / "large").write_bytes(data := os.urandom(11 << 20))
    send, sent = AIOHTTPSession.send, []

    async def forgetful(self, request):
        answer = await send(self, request)
        if "uploadId" in request.url:
            sent.append("UploadPart" if request.method == "PUT" else "CompleteMultipartUpload")
            if sent[-1] == lost and sent.count(lost) == 1:
                raise ConnectionClosedError(endpoint_url=request.url)
        return answer

    monkeypatch.setattr(AIOHTTPSession, "send", forgetful)
    (remote := S3Bucket(s3_url)).upload("large", path, "digest")
    assert lost != "UploadPart" or sent.count(lost) == 4
    assert (remote.read("large"), remote.marked_state("large").sha256) == (data, "digest")


@pytest.mark.parametrize("size", [100, 11 << 20], ids=["whole", "in parts"])
def test_a_byte_that_flips_on_its_way_up_is_refused_and_sent_again(
    s3_url, tmp_path, monkeypatch, size
):
    from aiobotocore.httpsession import AIOHTTPSession

    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (path := tmp_path / "file").write_bytes(data := os.urandom(size))
    send, flipped = AIOHTTPSession.send, []

    async def noisy(self, request):
        if request.method == "PUT" and not flipped:
            flipped.append(sound := request.body.read())
            request.body = bytes([sound[0] ^ 1]) + sound[1:]
        return await send(self, request)

    monkeypatch.setattr(AIOHTTPSession, "send", noisy)
    (remote := S3Bucket(s3_url)).upload("file", path, digest_bytes(data))
    assert flipped
    assert remote.read("file") == data


def test_what_this_machine_uploaded_is_not_downloaded_and_goes_when_it_is_deleted(
    s3_url, downloads
):
    store = Store(s3_url)
    file = keep(store, b"features")
    assert Store(s3_url).files.read(file.name, 1, 3) == b"eat"
    assert store.checked(file).read_bytes() == b"features"
    assert file.name not in downloads
    store.files.delete(file.name)
    assert not list(store.copy.folder.glob("*copy"))


def test_damage_that_one_machine_finds_is_known_to_all_until_it_is_mended(
    s3_url, s3_server, new_machine, downloads
):
    file = keep(Store(s3_url), b"sound")
    # Rot leaves an object's size and metadata as they were.
    marks = {"sha256": file.sha256}
    s3_server.files().pipe_file(f"{s3_url}/{file.name}", b"s0und", Metadata=marks)
    assert Store(s3_url).files.holds(file)
    assert file.name not in downloads

    assert Store(s3_url).files.digest(file.name) == digest_bytes(b"s0und")
    new_machine()
    downloads.clear()
    assert not Store(s3_url).files.holds(file)
    keep(Store(s3_url), b"sound")
    new_machine()
    assert Store(s3_url).files.holds(file)
    assert file.name not in downloads


def test_what_another_program_wrote_is_hashed_once_for_all_machines(
    s3_url, s3_server, new_machine, downloads
):
    file = keep(Store(s3_url), b"sound")
    for data in (b"sound", b"s0und"):
        s3_server.files().pipe_file(f"{s3_url}/{file.name}", data)
        downloads.clear()
        for _ in range(2):
            new_machine()
            assert Store(s3_url).files.holds(file) == (data == b"sound")
        assert downloads.count(file.name) == 1


def test_a_download_is_checked_and_made_once(
    s3_url, s3_server, monkeypatch, downloads, new_machine
):
    monkeypatch.setattr(bucket, "_CHUNK_BYTES", 100)
    store, data = Store(s3_url), os.urandom(1000)
    file, longer, gone = keep(store, data), keep(store, b"abc"), keep(store, b"def")
    s3_server.files().pipe_file(f"{s3_url}/{longer.name}", b"abcd")
    store.files.delete(gone.name)
    new_machine()
    store = Store(s3_url)

    assert store.checked(file).read_bytes() == data
    downloads.clear()
    assert store.checked(file).read_bytes() == data
    assert not downloads
    with pytest.raises(Damaged, match="does not match its digest"):
        store.files.fetch(longer)
    with pytest.raises(Damaged, match="is missing"):
        store.files.fetch(gone)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_store_in_use_survives_pickling_and_a_fork(s3_url):
    store = Store(s3_url)
    with store.files.lock("me", 0, print):
        file = keep(store, b"data")
        assert pickle.loads(pickle.dumps(store)).files.holds(file)
        child = multiprocessing.get_context("fork").Process(target=store.files.holds, args=[file])
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert store.files.lock_holder() == "me"
        assert store.files.holds(keep(store, b"after the fork"))


def test_a_missing_bucket_is_not_an_empty_store(s3_url):
    with pytest.raises(StoreError, match="The bucket of s3://nowhere/store does not exist"):
        Store("s3://nowhere/store")


@pytest.mark.parametrize("key", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_named_and_not_shown(s3_url, environment, key):
    environment(**{key: "mistyped-key"})
    with pytest.raises(StoreError, match=r"refused reading .* Check AWS_ACCESS_KEY_ID") as error:
        Store(s3_url)
    assert "mistyped" not in str(error.value)


def test_absent_keys_are_named(s3_url, environment):
    environment(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    with pytest.raises(StoreError, match="There are no credentials"):
        Store(s3_url)


def test_an_endpoint_that_never_answered_fails_with_one_message(s3_url, environment, caplog):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        environment(AWS_ENDPOINT_URL=f"http://{HOST}:{closed.getsockname()[1]}")
        with pytest.raises(StoreError, match=r"does not answer.*Check AWS_ENDPOINT_URL"):
            Store(s3_url)
    assert not caplog.records


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(StoreError, match=r'Install "mm-assets\[s3\]"'):
        Store("s3://bucket/store")


def test_a_url_with_credentials_is_refused_unrepeated():
    with pytest.raises(StoreError, match="must hold no credentials") as error:
        Store("memory://user:hunter2@bucket/store")
    assert "hunter2" not in str(error.value)
