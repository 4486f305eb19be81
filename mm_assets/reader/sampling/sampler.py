"""A batch sampler that fills a token budget, and resumes mid-epoch on any number of ranks."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from mm_assets.errors import SettingsError
from mm_assets.io.digests import digest_bytes
from mm_assets.reader.sampling.coming import with_coming
from mm_assets.reader.sampling.epochs import Rules, Share, plan_epoch
from mm_assets.reader.sampling.handover import Handover
from mm_assets.reader.sampling.ranks import EpochReport, RankSteps, share_among_ranks
from mm_assets.reader.sampling.weights import share, shares_of
from mm_assets.store.contract import differences

_log = logging.getLogger(__name__)


class _State(BaseModel):
    format: Literal[1]
    """Must change with anything that changes the order, or old states would resume wrongly."""
    settings: dict[str, Any]
    epoch: NonNegativeInt
    yielded: list[tuple[PositiveInt, PositiveInt]]
    """A world size, and the batches that each rank yielded, for each stretch of the epoch."""


@dataclass
class _Position:
    epoch: int
    earlier: tuple[tuple[int, int], ...] = ()
    """The stretches of this epoch that ran under another deal."""
    steps: int = 0
    handover: Handover | None = field(default=None, compare=False)


class TokenBudgetSampler:
    """Yields one rank's batches of indices into `lengths`. Give it as a `batch_sampler`.

    A batch's size times its longest length stays within `tokens_per_batch`; with `packed`, the sum
    of its lengths does. `weights` says how often an epoch sees each sample of a config, and
    `configs` names each sample's config; without it, a cache's own weights hold. `uneven` decides
    the rare case in which there are too few samples to give every rank the same number of steps.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        tokens_per_batch: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        *,
        max_batch_size: int | None = None,
        batch_size_divisor: int = 1,
        rounding: Literal["floor", "ceil", "nearest"] = "floor",
        packed: bool = False,
        uneven: Literal["repeat", "drop"] = "repeat",
        configs: ArrayLike | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        if not (_is_count(rank) and _is_count(world_size) and rank < world_size):
            raise SettingsError(
                f"rank must be an integer from 0 to world_size - 1, but rank is {rank!r} and "
                f"world_size is {world_size!r}."
            )
        try:
            self._rules = Rules(
                tokens_per_batch=tokens_per_batch,
                seed=seed,
                max_batch_size=max_batch_size,
                batch_size_divisor=batch_size_divisor,
                rounding=rounding,
                packed=packed,
                uneven=uneven,
            )
        except ValidationError as error:
            raise SettingsError(f"{_first_problem(error)}.") from None
        if packed and batch_size_divisor != 1:
            raise SettingsError("A packed batch is one row. Leave batch_size_divisor out.")
        self.rank, self.world_size, self.seed = int(rank), int(world_size), self._rules.seed
        self._lengths = _checked_lengths(lengths)
        given = _shares(configs, weights or {}, len(self._lengths))
        self._shares = shares_of(lengths) if weights is None else given
        self._settings = self._rules.model_dump() | {
            "samples": len(self._lengths),
            "lengths": _digest(self._lengths),
            "weights": [
                f"{one.count} of {name} {_digest(one.members)}"
                for name, one in self._shares.items()
            ],
        }
        self._position = _Position(0)
        self._restored: _Position | None = None
        self._named_epoch: int | None = None
        self._spare_pass = False
        self._shared: tuple[_Position, RankSteps] | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Picks the order. Naming the epoch of a loaded state keeps that state's place."""
        if not _is_count(epoch):
            raise SettingsError(f"The epoch must be an integer from 0 up, not {epoch!r}.")
        self._named_epoch = int(epoch)
        if epoch != self.epoch:
            self._position = self._start(int(epoch))

    def __len__(self) -> int:
        """The number of batches that an iteration yields, the same on every rank."""
        start = self._start(self.epoch)
        return len(self._steps(start).steps) - start.steps

    def __iter__(self) -> Iterator[list[int]]:
        # Not a generator itself: a state taken before the first batch must already be this pass's.
        self._position = position = self._start(self.epoch)
        position.handover = Handover()
        return position.handover.of(self._count(position))

    def preview(self) -> Iterator[list[int]]:
        """The batches that an iteration yields, without counting them in the state."""
        return self._batches(self._start(self.epoch))

    def report(self) -> EpochReport:
        return self._steps(self._position).report(self._rules)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, equal on all ranks. Raises if it would count batches fetched ahead."""
        if self._position.handover:
            self._position.handover.require_exact_count()
        stretches = [*self._position.earlier, (self.world_size, self._position.steps)]
        yielded = [stretch for stretch in stretches if stretch[1]]
        state = _State(format=1, settings=self._settings, epoch=self.epoch, yielded=yielded)
        return state.model_dump(mode="json")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from any rank's state, whatever the world size was."""
        try:
            state = _State.model_validate(state_dict)
        except ValidationError as error:
            raise SettingsError(
                f"This is not a state that TokenBudgetSampler can read: {_first_problem(error)}."
            ) from None
        if changed := list(differences(state.settings, self._settings)):
            listed = "; ".join(f"{name} was {old} and is {new}" for name, old, new in changed)
            raise SettingsError(
                f"The sampler's state is from other data or settings: {listed}. Use the release, "
                "filters and settings that it was saved with, or start a new epoch without it."
            )
        restored = _Position(state.epoch, tuple(state.yielded))
        if state.yielded and state.yielded[-1][0] == self.world_size:
            restored = _Position(state.epoch, restored.earlier[:-1], state.yielded[-1][1])
        # StatefulDataLoader loads late, after the caller has named this epoch or the next.
        moved_on = self._position == _Position(state.epoch + 1)
        named = self._named_epoch == state.epoch
        finished = (moved_on or named) and restored.steps >= len(self._steps(restored).steps)
        # Given a state from after the loop, its workers run through one pass that it throws away.
        self._spare_pass = finished and named
        self._restored = restored
        self._position = self._start(self.epoch if finished and moved_on else state.epoch)

    def _start(self, epoch: int) -> _Position:
        restored = self._restored
        return replace(restored) if restored and restored.epoch == epoch else _Position(epoch)

    def _batches(self, start: _Position) -> Iterator[list[int]]:
        shared = self._steps(start)
        steps = range(start.steps, len(shared.steps))
        # In turns, or rank 0 would always have a step's largest batch.
        yield from with_coming(shared.batch(n, (self.rank + n) % self.world_size) for n in steps)

    def _count(self, position: _Position) -> Iterator[list[int]]:
        for batch in self._batches(replace(position)):
            position.steps += 1
            yield batch
        if position is self._position:
            self._restored = self._restored if self._spare_pass else None
            self._spare_pass = False

    def _steps(self, position: _Position) -> RankSteps:
        key = replace(position, steps=0)
        if self._shared is None or self._shared[0] != key:
            rules, epoch = self._rules, position.epoch
            plan = plan_epoch(self._lengths, self._shares, rules, epoch)
            # Replaying the earlier deals finds what is left, so a state needs no list of samples.
            for number, (ranks, steps) in enumerate(position.earlier):
                plan = share_among_ranks(plan, rules, ranks, rules.random(2, epoch, number)).rest(
                    steps
                )
            random = rules.random(2, epoch, len(position.earlier))
            shared = share_among_ranks(plan, rules, self.world_size, random)
            if self.rank == 0 and (len(shared.repeated) or len(shared.dropped)):
                _log.warning(
                    f"Epoch {epoch} repeats {len(shared.repeated)} and drops {len(shared.dropped)} "
                    f"samples to give {self.world_size} ranks equal steps. See sampler.report()."
                )
            self._shared = key, shared
        return self._shared[1]


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= 0)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'state'}: {problem['msg']}"


def _digest(values: np.ndarray) -> str:
    return digest_bytes(values.astype("<i8", copy=False).tobytes())[:16]


def _checked_lengths(lengths: ArrayLike) -> np.ndarray:
    values = np.asarray(lengths)
    if values.ndim != 1 or (len(values) and (values.dtype.kind not in "iu" or values.min() < 1)):
        raise SettingsError("lengths must be one positive integer a sample, as cache.lengths is.")
    return values.astype(np.int64)


def _shares(
    configs: ArrayLike | None, weights: Mapping[str, float], total: int
) -> dict[str, Share]:
    if not weights:
        return {}
    if configs is None or len(column := pd.Series(configs)) != total:
        raise SettingsError('weights needs one config a sample: configs=cache.manifest["config"].')
    numbers, found = column.factorize()
    names = list(found)
    shares = {}
    for name, weight in sorted(weights.items()):
        if name not in names:
            raise SettingsError(f"weights names {name!r}, but the configs are {sorted(names)}.")
        if not (math.isfinite(weight) and weight >= 0):
            raise SettingsError(f"The weight of {name!r} must be 0 or more, not {weight}.")
        members = np.flatnonzero(numbers == names.index(name))
        shares[name] = share(members, weight)
    return shares
