"""Finding devices, and keeping two workers on a machine off the same GPU."""

import contextlib
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from mm_assets.errors import WorkerError

if TYPE_CHECKING:
    from mm_assets.settings.fields import GpuSettings

# Only CUDA's allocator has an exception of its own; MPS, cuBLAS, cuDNN and the CPU say it in words.
_NO_MEMORY = re.compile(
    "out of memory|ALLOC(ATION)?_FAILED|allocate memory|not enough memory|Invalid buffer size"
)


def resolve_devices(settings: "GpuSettings") -> list[str]:
    """A device for each worker. CUDA numbers count the GPUs that `CUDA_VISIBLE_DEVICES` leaves."""
    wanted, cpus = settings.device, ["cpu"] * settings.cpu_workers
    if wanted == "cpu":
        return cpus
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{number}" for number in range(count)]
    mps = ["mps"] if torch.backends.mps.is_available() else []
    if wanted == "auto":
        return gpus or mps or cpus
    if wanted == "mps":
        if not mps:
            raise WorkerError("device is mps, but PyTorch finds no Apple GPU. Set device=cpu.")
        return mps
    if wanted != "cuda":
        gpus = [gpu for gpu in gpus if gpu == f"cuda:{int(wanted.removeprefix('cuda:'))}"]
    if not gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        limit = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
        raise WorkerError(
            f"device is {wanted}, but PyTorch {torch.__version__} finds {count or 'no'} CUDA "
            f"device{'s' * (count != 1)}{limit}. Check the driver and the PyTorch build, or set "
            "device=auto."
        )
    return gpus


@contextlib.contextmanager
def lease(
    devices: Sequence[str], on_wait: Callable[[str], None], beat: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Holds the first free device against every other worker on this machine.

    The kernel frees it on any exit. `beat` is called during a wait, and may raise to end it.
    """
    with contextlib.ExitStack() as held:
        if not (device := _lock_first(devices, held)):
            names = " or ".join(map(describe, devices))
            on_wait(f"Waiting for {names}, which another build holds ({_lock_folder()}).")
        while not device:
            time.sleep(0.2)
            beat()
            device = _lock_first(devices, held)
        yield device


def describe(device: str) -> str:
    """The device and its make, such as `cuda:0 (NVIDIA H100)`."""
    if device.startswith("cuda"):
        import torch

        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({_processor_name()})"


def batch_patches(device: str, asked: int | None) -> int:
    """A large GPU would finish a CPU's batch sooner than Python can launch its kernels."""
    return asked or (32_768 if device.startswith("cuda") else 4096)


def working_precision(device: str, precision: str) -> str:
    """Emulated bfloat16 is several times slower than float32, and further from the truth."""
    return precision if _has_bfloat16(device) else "float32"


@contextlib.contextmanager
def attention_without_plans(device: str) -> Iterator[None]:
    """Keeps attention from cuDNN, which plans for each new shape for longer than a batch takes.

    It also keeps cuDNN from rounding a float32 convolution to TF32. The switches are the whole
    process's, so this goes around threads and not into them.
    """
    from torch.backends import cuda, cudnn

    convolution = cudnn.conv  # type: ignore[attr-defined]
    attention, precision = cuda.cudnn_sdp_enabled(), convolution.fp32_precision
    if device.startswith("cuda"):
        cuda.enable_cudnn_sdp(False)
        convolution.fp32_precision = "ieee"
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(attention)
        convolution.fp32_precision = precision


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or bool(_NO_MEMORY.search(str(error))) or is_out_of_memory(error.__cause__)


@contextlib.contextmanager
def within_memory(device: str, what: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise WorkerError(f"{what} does not fit in the memory of {device}. {way_out}") from None


def _has_bfloat16(device: str) -> bool:
    import torch

    if device.startswith("cuda"):
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if not hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu._is_avx512_bf16_supported()
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))


def _lock_first(devices: Sequence[str], held: contextlib.ExitStack) -> str | None:
    folder = _lock_folder()
    for device in devices:
        if device == "cpu":
            return device
        path = folder / f"{_physical_name(device)}.lock"
        try:
            # Not sticky: Linux's protected_regular forbids O_CREAT on another user's file there.
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o777)
            held.enter_context(FileLock(path, mode=0o666, thread_local=False, blocking=False))
            return device
        except Timeout:
            continue
        except OSError as error:
            raise WorkerError(
                f"Cannot lease {device}: {error}. Make {folder} writable for all users."
            ) from error
    return None


def _physical_name(device: str) -> str:
    """The same for a GPU whatever number `CUDA_VISIBLE_DEVICES` gives it."""
    if device == "mps":
        return device
    import torch

    return f"cuda-{torch.cuda.get_device_properties(device).uuid}"


def _lock_folder() -> Path:
    return Path(tempfile.gettempdir(), "mm-assets-devices")


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
