import copy
import json
import os
import subprocess
import sys
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mm_assets import ResumableLoader, TokenBudgetSampler
from mm_assets.errors import SettingsError
from mm_assets_tests.kit import ranks
from mm_assets_tests.kit.ranks import LENGTHS

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

SAMPLES = range(len(LENGTHS))


def sampler(epoch=0):
    made = TokenBudgetSampler(LENGTHS, 4096)
    made.set_epoch(epoch)
    return made


def resumable(workers, **options):
    return ResumableLoader(SAMPLES, sampler(), num_workers=workers, collate_fn=list, **options)


def stateful(workers, **options):
    return StatefulDataLoader(
        SAMPLES, batch_sampler=sampler(), num_workers=workers, collate_fn=list, **options
    )


def test_resumes_ignore_prefetching_and_the_number_of_workers():
    whole = list(sampler(1))
    state, batches = sampler(1).state_dict(), []
    # The third stop comes when the workers have already drained the epoch.
    for workers, steps in [(2, 3), (0, 2), (1, len(whole) - 6), (2, None)]:
        loader = resumable(workers)
        loader.load_state_dict(state)
        assert (loader.epoch, len(loader)) == (1, len(whole) - len(batches))
        batches += islice(loader, steps)
        state = loader.state_dict()
    assert batches == whole


def test_persistent_workers_go_on_to_whole_later_epochs():
    first = resumable(0)
    batches = list(islice(first, 4))
    loader = resumable(1, persistent_workers=True)
    loader.load_state_dict(first.state_dict())
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        batches += loader
    assert batches == [*sampler(0), *sampler(1)]


def test_starting_a_pass_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    next(iter(resumable(0)))
    assert torch.equal(torch.get_rng_state(), before)


def test_what_would_spoil_a_resume_is_refused():
    with pytest.raises(SettingsError, match="in_order"):
        resumable(1, in_order=False)
    with pytest.raises(SettingsError, match="500 samples"):
        ResumableLoader(range(500), sampler())


def test_a_plain_loader_without_workers_resumes_from_the_samplers_state():
    first, second = sampler(), sampler()
    loader = DataLoader(SAMPLES, batch_sampler=first, collate_fn=list)
    batches = list(islice(loader, 3))
    second.load_state_dict(first.state_dict())
    batches += copy.deepcopy(list(islice(second, 2)))
    first.load_state_dict(second.state_dict())
    assert [*batches, *loader] == list(sampler())


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("steps", [1, len(sampler()) - 1])
def test_the_samplers_state_is_refused_while_workers_are_ahead(kind, steps):
    ahead = sampler()
    batches = iter(kind(SAMPLES, batch_sampler=ahead, num_workers=2, collate_fn=list))
    taken = list(islice(batches, steps))
    with pytest.raises(SettingsError, match=r"would skip them.*ResumableLoader"):
        ahead.state_dict()
    assert [*taken, *batches] == list(sampler())
    ahead.set_epoch(1)
    assert ahead.state_dict() == sampler(1).state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_resumes_again_and_again(workers):
    state, batches = {}, []
    for steps in (0, 3, 0, 5, None):
        loader = stateful(workers)
        loader.load_state_dict(state)
        loader.batch_sampler.set_epoch(1)
        batches += islice(loader, steps)
        state = loader.state_dict()
    assert batches == list(sampler(1))


def test_torchdata_resumes_from_sparse_snapshots():
    first, second = (stateful(2, snapshot_every_n_steps=3) for _ in range(2))
    batches = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert [*batches, *second] == list(sampler())


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_goes_from_the_end_of_an_epoch_to_the_next(workers):
    first = stateful(workers)
    list(first)
    loader = stateful(workers)
    loader.load_state_dict(first.state_dict())
    loader.batch_sampler.set_epoch(1)
    assert list(loader) == list(sampler(1))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_torchdata_does_not_replay_an_epoch_whose_loop_had_ended(workers, persistent):
    first = stateful(workers, persistent_workers=persistent)
    list(first)
    loader = stateful(workers, persistent_workers=persistent)
    loader.load_state_dict(first.state_dict())
    for epoch, expected in enumerate([[], list(sampler(1))]):
        loader.batch_sampler.set_epoch(epoch)
        assert list(loader) == expected


def test_torchdata_resumes_on_another_number_of_ranks():
    def loader(rank, size):
        ranked = TokenBudgetSampler(LENGTHS, 4096, rank, size)
        return StatefulDataLoader(SAMPLES, batch_sampler=ranked, num_workers=1, collate_fn=list)

    state, batches = {}, []
    for size, steps in [(2, 4), (3, None)]:
        loaders = [loader(rank, size) for rank in range(size)]
        for each in loaders:
            each.load_state_dict(state)
            batches += islice(each, steps)
        state = loaders[0].state_dict()
    assert sorted(index for batch in batches for index in batch) == list(SAMPLES)


def torchrun(folder, processes, workers, steps):
    # The ranks meet through files, because torch's TCP store listens on every interface.
    meeting = folder / f"meeting-{processes}"
    loopback = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}"]
    command += ["--local-addr=127.0.0.1", ranks.__file__]
    result = subprocess.run(
        [*command, str(folder), str(workers), str(steps)],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "launches",
    [
        [(2, 2, 5), (3, 0, 99)],
        [(3, 1, 2), (1, 2, 7), (4, 0, 3), (2, 1, 99)],
    ],
    ids=["one resume", "three resumes"],
)
@pytest.mark.slow
def test_real_ranks_resume_at_another_world_size_and_see_each_sample_once(tmp_path, launches):
    for launch in launches:
        torchrun(tmp_path, *launch)
    steps = json.loads((tmp_path / "saved.json").read_text())["seen"]
    assert {len(step) for step in steps} == {processes for processes, _, _ in launches}
    assert sorted(index for step in steps for batch in step for index in batch) == list(SAMPLES)
