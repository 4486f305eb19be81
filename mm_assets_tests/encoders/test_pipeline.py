import subprocess
import sys
import threading
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_assets.conversation import Request
from mm_assets.encoders.running import batching as pipeline
from mm_assets.encoders.running.batching import encode_images
from mm_assets.encoders.running.devices import attention_without_plans
from mm_assets.errors import ModelError, ShardError, WorkerError
from mm_assets_tests.kit.towers import encode, error, job_for, noise, reference, request_for

few_examples = settings(
    max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


class Echo:
    """An encoder whose codes are its pixels, on a device with room for `memory` patches."""

    ragged = shares_cores = False

    def __init__(self, memory=10**9, failure=None):
        self.memory, self.batches = memory, []
        self.failure = failure or torch.OutOfMemoryError("CUDA out of memory")

    def patches(self, request):
        return request.positions

    def prepare(self, image, request):
        return torch.from_numpy(np.array(image)[0])

    def encode(self, prepared, requests):
        if len(pixels := torch.cat(prepared)) > self.memory:
            raise self.failure
        self.batches.append([request.positions for request in requests])
        return {"codes": pixels}


def job(number, patches, load=None):
    flat = Image.new("RGB", (patches, 1), (number % 256, 0, 0))
    made = job_for(flat, Request("image", str(number), {}, (1, 1, patches), patches))
    made.load = load or made.load
    return made


def key_of(job):
    return bytes.fromhex(job.request.key)


def run(encoder, jobs, max_patches=100):
    return encode_images(encoder, jobs, device="cpu", max_patches=max_patches, threads=2)


def assert_each_came_back_once(encoder, sizes, max_patches=100):
    jobs = list(map(job, count(), sizes))
    numbers, results = list(map(key_of, jobs)), list(run(encoder, jobs, max_patches))
    assert sorted(key for key, _ in results) == sorted(numbers)
    for key, outputs in results:
        number = numbers.index(key)
        assert outputs["codes"].tolist() == [[number, 0, 0]] * sizes[number]


@pytest.fixture(autouse=True)
def leaves_no_thread():
    before = set(threading.enumerate())
    yield
    left = [thread.name for thread in set(threading.enumerate()) - before]
    assert not [name for name in left if name.startswith(("decode", "ThreadPoolExecutor"))]


@pytest.fixture(params=[1, 2], ids=["one lane", "two lanes as on CUDA"])
def lanes(request, monkeypatch):
    monkeypatch.setitem(pipeline._LANES, "cpu", request.param)
    return request.param


@few_examples
@given(sizes=st.lists(st.integers(1, 150), max_size=40))
def test_batches_keep_under_the_limit_and_a_larger_image_goes_alone(lanes, sizes):
    encoder = Echo()
    assert_each_came_back_once(encoder, sizes)
    assert all(sum(batch) <= 100 or len(batch) == 1 for batch in encoder.batches)


def test_later_images_fill_the_gaps():
    encoder = Echo()
    assert_each_came_back_once(encoder, [70, 60, 80, 40, 30, 20])
    assert encoder.batches == [[70, 30], [60, 40], [80, 20]]


@few_examples
@given(sizes=st.lists(st.integers(1, 30), max_size=40), memory=st.integers(30, 99))
def test_batches_shrink_until_they_fit_and_no_image_is_lost_or_repeated(lanes, sizes, memory):
    encoder = Echo(memory)
    assert_each_came_back_once(encoder, sizes)
    assert sum(map(len, encoder.batches)) == len(sizes)


def _cpu_allocator_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize(
    "failure",
    [
        _cpu_allocator_error,
        MemoryError,
        lambda: RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_every_kind_of_out_of_memory_is_survived(failure):
    assert_each_came_back_once(Echo(25, failure()), [10] * 12)


def test_an_image_that_fits_only_alone_on_the_device_is_given_the_device(monkeypatch):
    monkeypatch.setitem(pipeline._LANES, "cpu", 2)
    both, calls = threading.Barrier(2, timeout=30), count()

    class Crowded(Echo):
        def encode(self, prepared, requests):
            if next(calls) < 2:
                both.wait()
                raise self.failure
            return super().encode(prepared, requests)

    assert_each_came_back_once(Crowded(), [100] * 5)


def test_an_image_that_never_fits_is_a_worker_error(lanes):
    with pytest.raises(WorkerError, match=r"90 positions does not fit .* or use a larger one"):
        list(run(Echo(50), [job(0, 10), job(1, 90), job(2, 10)]))


@pytest.mark.parametrize("failure", [RuntimeError("shapes differ"), ModelError("not finite")])
def test_any_other_failure_of_the_encoder_is_passed_on(lanes, failure):
    with pytest.raises(type(failure), match=str(failure)):
        list(run(Echo(0, failure), [job(number, 10) for number in range(50)]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_value_that_is_not_finite_is_found_in_any_output(value, dtype):
    class Spoilt(Echo):
        def encode(self, prepared, requests):
            outputs = {name: torch.ones(40, 4099, dtype=dtype) for name in ("codes", "more")}
            outputs["more"][17, 1234] = value
            return outputs

    with pytest.raises(ModelError, match="not finite"):
        list(run(Spoilt(), [job(0, 40)]))


@pytest.mark.cuda
@needs_cuda
def test_a_gpu_that_really_runs_out_of_memory_loses_no_image_and_never_plans_attention():
    whole = torch.cuda.get_device_properties(0).total_memory

    class Hungry(Echo):
        def encode(self, prepared, requests):
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            torch.empty(whole // 15 * len(prepared), dtype=torch.uint8, device="cuda:0")
            return super().encode(prepared, requests)

    jobs = [job(number, 2) for number in range(60)]
    results = dict(encode_images(Hungry(), jobs, device="cuda:0", max_patches=100, threads=2))
    assert [results[key_of(one)]["codes"][0, 0] for one in jobs] == list(range(60))


@pytest.mark.parametrize(
    ("device", "asked", "pictures"), [("cpu", None, 4), ("cuda:1", None, 32), ("cuda:1", 2000, 2)]
)
def test_a_gpu_takes_larger_batches_unless_a_size_is_set(monkeypatch, device, asked, pictures):
    monkeypatch.setattr(pipeline, "_on_lane", lambda *_: nullcontext(False))
    encoder, jobs = Echo(), [job(number, 1000) for number in range(64)]
    list(encode_images(encoder, jobs, device=device, max_patches=asked, threads=2))
    assert set(map(len, encoder.batches)) == {pictures}


def test_attention_is_kept_from_cudnn_on_a_gpu_and_only_meanwhile():
    for device, allowed in (("cuda:1", False), ("cpu", True)):
        with attention_without_plans(device):
            assert torch.backends.cuda.cudnn_sdp_enabled() == allowed
        assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_failure_to_decode_is_passed_on(lanes):
    def load():
        raise ShardError("row 1 changed")

    with pytest.raises(ShardError, match="row 1 changed"):
        list(run(Echo(), [job(0, 10), job(1, 10, load)]))


def test_a_failure_of_the_jobs_is_passed_on(lanes):
    def jobs():
        yield from (job(number, 30) for number in range(40))
        raise ShardError("cut short")

    with pytest.raises(ShardError, match="cut short"):
        list(run(Echo(), jobs()))


def test_endless_jobs_are_read_a_bounded_way_ahead_and_can_be_abandoned(lanes):
    numbers = count()
    with closing(run(Echo(), (job(number, 50) for number in numbers))) as results:
        for _ in range(30):
            next(results)
    assert next(numbers) <= 30 + 2 * (4 + lanes + 1)


def test_the_next_batch_runs_while_the_caller_holds_a_result():
    second = threading.Event()

    class Telling(Echo):
        def encode(self, prepared, requests):
            if self.batches:
                second.set()
            return super().encode(prepared, requests)

    with closing(run(Telling(), [job(0, 100), job(1, 100)])) as results:
        next(results)
        assert second.wait(30)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, needs_cuda])]
)
def test_a_real_encoders_outputs_come_back_as_their_raw_bytes(lanes, device):
    encoder = reference().encoder(precision="bfloat16", device=device)
    images = [noise(32 * (1 + number % 4), 64, number) for number in range(12)]
    jobs = [job_for(image, request_for(image, number)) for number, image in enumerate(images)]

    results = dict(encode_images(encoder, jobs, device=device, max_patches=48, threads=2))

    for one, image in zip(jobs, images, strict=True):
        outputs = results[key_of(one)]
        assert list(outputs) == ["codes", "deepstack_0", "deepstack_1"]
        values = torch.from_numpy(np.hstack(list(outputs.values()))).view(torch.bfloat16)
        assert error(values, encode(encoder, [image]).float()) < 0.01


@pytest.mark.slow
def test_the_gpu_check_needs_no_library_of_the_pipeline():
    absent = ("dagster", "pydantic", "duckdb", "ijson", "qwen_vl_utils", "tomli_w", "imagehash")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.gpu_check"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
