"""Planned batches, dealt to ranks as steps of like size."""

import heapq
from dataclasses import dataclass

import numpy as np

from mm_assets.reader.sampling.epochs import EpochPlan, Rules, band, cut


@dataclass(frozen=True)
class EpochReport:
    """What all ranks do together, from the epoch's start or from its last change of world size."""

    steps: int
    samples: int
    repeated: tuple[int, ...]
    """Samples that are seen once more, so that every rank has a last step."""
    dropped: tuple[int, ...]
    tokens: int
    padding: float
    """The share of padded tokens that are padding."""
    batches_over_budget: int


@dataclass(frozen=True)
class RankSteps:
    plan: EpochPlan
    steps: np.ndarray  # (steps, ranks): batches of the plan
    repeated: np.ndarray
    dropped: np.ndarray

    def batch(self, step: int, rank: int) -> list[int]:
        batch = self.steps[step, rank]
        return self.plan.samples[self.plan.starts[batch] : self.plan.stops[batch]].tolist()

    def rest(self, steps_done: int) -> EpochPlan:
        """What another number of ranks must still see. Repeats are not owed, but drops are."""
        owed = np.full(len(self.plan.starts), steps_done < len(self.steps))
        owed[self.steps[:steps_done]] = False
        return self.plan.with_batches(self.plan.starts[owed], self.plan.stops[owed])

    def report(self, rules: Rules) -> EpochReport:
        batches = self.steps.ravel()
        tokens = int(self.plan.reduce(np.add)[batches].sum())
        costs = _costs(self.plan, rules, self.plan.reduce(np.maximum))[batches]
        return EpochReport(
            steps=len(self.steps),
            samples=int((self.plan.stops - self.plan.starts)[batches].sum()),
            repeated=tuple(self.repeated.tolist()),
            dropped=tuple(self.dropped.tolist()),
            tokens=tokens,
            padding=1 - tokens / int(costs.sum()) if tokens else 0.0,
            batches_over_budget=int((costs > rules.tokens_per_batch).sum()),
        )


def share_among_ranks(
    plan: EpochPlan, rules: Rules, ranks: int, random: np.random.RandomState
) -> RankSteps:
    plan = _even_out(plan, rules, ranks)
    longest = plan.reduce(np.maximum)
    # Largest first: by tokens to within 3%, then by length, on which attention's cost depends.
    order = np.lexsort((band(longest, 6), band(_costs(plan, rules, longest), 5)))
    whole, spare = divmod(len(order), ranks)
    repeated = dropped = np.empty(0, np.int64)
    if spare and rules.uneven == "drop":
        # The batches with the fewest samples, and among those any, so that epochs differ.
        sizes = (plan.stops - plan.starts)[order]
        out = np.lexsort((random.permutation(len(order)), sizes))[:spare]
        left_out = plan.with_batches(plan.starts[order[out]], plan.stops[order[out]])
        dropped = plan.samples[left_out.positions()]
        order = np.delete(order, out)
    last = np.empty((0, ranks), np.int64)
    if spare and rules.uneven == "repeat":
        # Every batch is one sample by now. A run of like ones, anywhere, makes the last step.
        start = random.randint(max(len(order) - ranks, 0) + 1)
        run = start + random.permutation(min(ranks, len(order)))
        last = np.resize(order[run], (1, ranks))
        repeated = plan.samples[plan.starts[last[0, spare:]]]
        order = np.delete(order, run[:spare])
    # The repeats come last, where no resume can add to them.
    steps = np.vstack([order.reshape(whole, ranks)[random.permutation(whole)], last])
    return RankSteps(plan, steps, repeated, dropped)


def _costs(plan: EpochPlan, rules: Rules, longest: np.ndarray) -> np.ndarray:
    return plan.reduce(np.add) if rules.packed else longest * (plan.stops - plan.starts)


def _even_out(plan: EpochPlan, rules: Rules, ranks: int) -> EpochPlan:
    """Halves batches until they fill whole steps, so that nothing need be repeated or dropped."""
    if not _can_fill_steps(plan, ranks):
        # Halves that were made for an earlier number of ranks may fit together again.
        positions = plan.positions()
        plan = cut(plan.samples[positions], plan.lengths[positions], plan.rounds[positions], rules)
    missing = -len(plan.starts) % ranks
    if not missing or (rules.uneven == "drop" and not _can_fill_steps(plan, ranks)):
        return plan
    sizes = plan.stops - plan.starts
    fullest = np.argsort(-sizes, kind="stable")[:missing]
    heap = [(-int(sizes[batch]), int(plan.starts[batch])) for batch in fullest]
    heapq.heapify(heap)
    divisor = rules.batch_size_divisor
    while missing and heap[0][0] < -1:
        size, start = -heap[0][0], heap[0][1]
        half = max(size // 2 // divisor, 1) * divisor if size > divisor else size // 2
        heapq.heapreplace(heap, (-half, start))
        heapq.heappush(heap, (half - size, start + half))
        missing -= 1
    return plan.with_batches(
        np.append(np.delete(plan.starts, fullest), [start for _, start in heap]),
        np.append(np.delete(plan.stops, fullest), [start - negated for negated, start in heap]),
    )


def _can_fill_steps(plan: EpochPlan, ranks: int) -> bool:
    batches = len(plan.starts)
    return bool((plan.stops - plan.starts).sum() >= batches + -batches % ranks)
