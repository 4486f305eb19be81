import json
from collections import Counter
from itertools import chain, islice

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_assets import TokenBudgetSampler
from mm_assets.errors import SettingsError

some_lengths = st.lists(st.integers(1, 40) | st.integers(1, 300), max_size=80)
some_rules = st.fixed_dictionaries(
    {
        "tokens_per_batch": st.integers(20, 400),
        "seed": st.integers(0, 9),
        "max_batch_size": st.none() | st.integers(1, 9),
        "uneven": st.sampled_from(["repeat", "drop"]),
    }
).flatmap(
    lambda rules: st.sampled_from([{}, {"packed": True}, {"batch_size_divisor": 4}]).map(
        rules.__or__
    )
)
world_sizes = st.integers(1, 7)


def realistic(count):
    return np.random.default_rng(0).lognormal(7.8, 0.8, count).astype(int).clip(64, 32768)


def world(lengths, size, state=None, **rules):
    ranks = [TokenBudgetSampler(lengths, rank=r, world_size=size, **rules) for r in range(size)]
    for sampler in ranks if state else ():
        sampler.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def run(ranks, limit=None):
    """Steps, each a batch for every rank. Fails if one rank would wait for another."""
    return list(zip(*(islice(sampler, limit) for sampler in ranks), strict=True))


def seen(steps):
    return Counter(chain.from_iterable(chain.from_iterable(steps)))


@given(some_lengths, some_rules, world_sizes)
def test_batches_keep_to_the_budget_and_the_report_is_true(lengths, rules, size):
    ranks = world(lengths, size, **rules)
    steps = run(ranks)
    report = ranks[-1].report()
    assert {len(sampler) for sampler in ranks} == {len(steps)} == {report.steps}
    costs = []
    for batch in chain.from_iterable(steps):
        sizes = [lengths[index] for index in batch]
        costs.append(sum(sizes) if rules.get("packed") else len(sizes) * max(sizes))
        assert costs[-1] <= rules["tokens_per_batch"] or len(batch) == 1
        assert 1 <= len(batch) <= (rules["max_batch_size"] or len(lengths))
    everyone = Counter(range(len(lengths)))
    assert seen(steps) + Counter(report.dropped) == everyone + Counter(report.repeated)
    assert report.samples == seen(steps).total()
    assert report.tokens == sum(lengths[index] for index in seen(steps).elements())
    assert report.tokens == pytest.approx(sum(costs) * (1 - report.padding))
    assert report.batches_over_budget == sum(cost > rules["tokens_per_batch"] for cost in costs)


@given(some_lengths, some_rules, world_sizes)
def test_ranks_are_evened_out_with_the_fewest_repeats_or_drops(lengths, rules, size):
    planned = sorted(map(len, TokenBudgetSampler(lengths, **rules)))
    report = TokenBudgetSampler(lengths, world_size=size, **rules).report()
    steps = -(-len(planned) // size)
    shortfall = max(steps * size - len(lengths), 0)
    if rules["uneven"] == "repeat" or not shortfall:
        assert (report.steps, len(report.repeated), report.dropped) == (steps, shortfall, ())
    else:
        assert (len(report.dropped), report.repeated) == (sum(planned[: len(planned) % size]), ())


@settings(max_examples=150)
@given(
    some_lengths,
    some_rules,
    st.lists(st.tuples(world_sizes, st.integers(0, 4)), min_size=1, max_size=4),
    world_sizes,
)
def test_any_chain_of_resumes_sees_each_sample_once(lengths, rules, stretches, last_size):
    state, steps, repeated, dropped = None, [], (), ()
    for size, limit in [*stretches, (last_size, None)]:
        ranks = world(lengths, size, state, **rules)
        for sampler in ranks:
            sampler.set_epoch(3)
        left, report = len(ranks[0]), ranks[0].report()
        taken = run(ranks, limit)
        if len(taken) == left and (taken or not steps):
            repeated, dropped = report.repeated, report.dropped
        elif not left and report.dropped:
            dropped = report.dropped
        steps += taken
        state = ranks[-1].state_dict()
        assert all(sampler.state_dict() == state for sampler in ranks)
    assert seen(steps) + Counter(dropped) == Counter(range(len(lengths))) + Counter(repeated)


@given(some_lengths, some_rules, world_sizes, st.integers(0, 5), st.integers(0, 5))
def test_resuming_on_as_many_ranks_changes_nothing(lengths, rules, size, first, second):
    state, steps = None, []
    for limit in (first, second, None):
        ranks = world(lengths, size, state, **rules)
        steps += run(ranks, limit)
        state = ranks[0].state_dict()
    assert steps == run(world(lengths, size, **rules))


def test_realistic_epochs_resume_with_no_repeat_and_hardly_a_changed_batch():
    lengths, state, steps = realistic(5000), None, []
    for size, limit in [(8, 11), (3, 40), (16, 5), (5, None)]:
        ranks = world(lengths, size, state, tokens_per_batch=32768)
        steps += run(ranks, limit)
        state = ranks[1].state_dict()
    assert seen(steps) == Counter(range(5000))
    assert state["yielded"][:3] == [[8, 11], [3, 40], [16, 5]]
    planned = set(map(tuple, TokenBudgetSampler(lengths, 32768)))
    assert len(planned - set(map(tuple, chain.from_iterable(steps)))) <= 7 + 2 + 15 + 4


def test_batches_that_were_halved_for_many_ranks_join_again_for_few():
    ranks = world([60] * 8 + [10] * 8, 8, tokens_per_batch=80, seed=3)
    (step,) = run(ranks, 1)
    assert seen([step]) == Counter(range(8))
    rest = run(world([60] * 8 + [10] * 8, 3, ranks[0].state_dict(), tokens_per_batch=80, seed=3))
    assert seen(rest) == Counter(range(8, 16))


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 8}, {"packed": True}])
def test_steps_are_even_shuffled_and_hardly_padded(options):
    lengths = realistic(20_000)
    ranks = world(lengths, 6, tokens_per_batch=16384, **options)
    cost = np.sum if options.get("packed") else lambda sizes: sizes.max() * len(sizes)
    costs = np.array([[cost(lengths[batch]) for batch in step] for step in run(ranks)])
    assert costs.sum() / (6 * costs.max(axis=1).sum()) > 0.98
    assert costs.sum(axis=0).max() / costs.sum(axis=0).min() < 1.005
    assert abs(np.corrcoef(costs[1:, 0], costs[:-1, 0])[0, 1]) < 0.15
    assert lengths.sum() / costs.sum() > 0.99


def test_the_order_depends_on_seed_and_epoch_alone():
    lengths = realistic(20_000)

    def batches(seed, *epochs):
        sampler = TokenBudgetSampler(lengths, 32768, seed=seed)
        for epoch in epochs:
            sampler.set_epoch(epoch)
            result = list(sampler)
        return result

    first = batches(0, 1)
    assert first == batches(0, 0, 1, 1)
    for other in (batches(0, 0), batches(1, 0), batches(1, 1)):
        shared = set(map(frozenset, first)) & set(map(frozenset, other))
        assert sum(map(len, shared)) < 0.05 * len(lengths)


def test_the_order_is_the_one_that_saved_states_rely_on():
    sampler = TokenBudgetSampler([5, 9, 5, 5, 9, 20, 5, 9, 5], 20, 1, 2, seed=7)
    sampler.set_epoch(2)
    assert (sampler.state_dict()["format"], list(sampler)) == (1, [[7, 0], [5]])


@pytest.mark.parametrize(
    ("budget", "options", "size"),
    [
        (110, {}, 8),
        (110, {"rounding": "nearest"}, 12),
        (90, {"rounding": "nearest"}, 8),
        (90, {"rounding": "ceil"}, 12),
        (120, {"rounding": "ceil"}, 12),
        (120, {"rounding": "ceil", "max_batch_size": 10}, 8),
        (120, {"max_batch_size": 3}, 3),
        (30, {}, 3),
        (9, {"rounding": "ceil"}, 1),
    ],
)
def test_the_divisor_rounds_batch_sizes(budget, options, size):
    sampler = TokenBudgetSampler([10] * 48, budget, batch_size_divisor=4, **options)
    assert set(map(len, sampler)) == {size}


def test_halved_batches_keep_to_the_divisor():
    steps = run(world([10] * 60, 4, tokens_per_batch=120, batch_size_divisor=4))
    assert sorted(len(batch) for step in steps for batch in step) == [4] * 3 + [8] * 3 + [12] * 2


def test_weights_hold_in_each_epoch_and_share_turns_fairly_across_epochs():
    configs = pd.Series(["a", "b", "c", "d"] * 20, index=range(500, 580), dtype="category")
    weights = {"a": 2.5, "b": 0.25, "c": 0}
    sampler = TokenBudgetSampler(realistic(80), 16384, configs=configs, weights=weights)
    total = Counter()
    for epoch in range(4):
        sampler.set_epoch(epoch)
        counts = seen([sampler])
        assert Counter(configs.iloc[list(counts.elements())]) == {"a": 50, "b": 5, "d": 20}
        total += counts
    assert [total[index] for index in range(80)] == [10, 1, 0, 4] * 20


@given(some_lengths.filter(len), some_rules, world_sizes, world_sizes, st.floats(1, 4))
def test_no_batch_holds_a_sample_twice(lengths, rules, size, next_size, weight):
    rules = rules | {"configs": np.arange(len(lengths)) % 2, "weights": {0: weight}}
    ranks = world(lengths, size, **rules)
    steps = run(ranks, 1)
    steps += run(world(lengths, next_size, ranks[0].state_dict(), **rules))
    assert all(len(set(batch)) == len(batch) for step in steps for batch in step)


def test_copies_are_kept_apart_with_little_padding_and_among_other_configs():
    configs = np.where(np.arange(5003) < 250, "a", "b")
    sampler = TokenBudgetSampler(realistic(5003), 32768, configs=configs, weights={"a": 3})
    assert seen([sampler]) == Counter([*range(5003), *range(250), *range(250)])
    assert all(len(set(batch)) == len(batch) for batch in sampler)
    assert sum(len(batch) for batch in sampler if max(batch) < 250) < 30
    assert sampler.report().padding < 0.02


@pytest.mark.parametrize(("uneven", "count"), [("drop", 3), ("repeat", 5)])
def test_epochs_drop_or_repeat_other_samples_and_keep_steps_even(uneven, count):
    lengths, chosen = realistic(5003), []
    ranks = world(lengths, 8, tokens_per_batch=32768, max_batch_size=1, uneven=uneven)
    for epoch in range(4):
        for sampler in ranks:
            sampler.set_epoch(epoch)
        chosen += ranks[0].report().dropped + ranks[0].report().repeated
        costs = lengths[np.array(run(ranks))[..., 0]]
        assert np.median(costs.max(axis=1) / costs.min(axis=1)) < 1.02
        assert costs[-1].max() / costs[-1].min() < 1.1
    assert len(set(chosen)) == len(chosen) == 4 * count
    assert lengths[chosen].max() > np.median(lengths)


def test_a_loaded_place_survives_a_peek_and_lasts_for_one_pass():
    (first,) = world(realistic(100), 1, tokens_per_batch=8192)
    first.set_epoch(4)
    whole = list(first)
    run([first], 3)
    (resumed,) = world(realistic(100), 1, first.state_dict(), tokens_per_batch=8192)
    assert (resumed.epoch, len(resumed)) == (4, len(whole) - 3)
    resumed.set_epoch(0)
    resumed.set_epoch(4)
    assert next(iter(resumed)) == whole[3]
    assert list(resumed) == whole[3:]
    assert list(resumed) == whole


def test_repeats_are_logged_once(caplog):
    run(world([50] * 3, 2, tokens_per_batch=50))
    (message,) = caplog.messages
    assert "repeats 1 and drops 0" in message


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lengths": [3, 5, 4]}, "lengths"),
        ({"lengths": [3, 4], "weights": None}, "samples was 3 and is 2"),
        ({"tokens_per_batch": 9}, "tokens_per_batch was 8 and is 9"),
        ({"seed": 1}, "seed"),
        ({"packed": True}, "packed"),
        ({"weights": {"a": 3}}, "weights"),
        ({"configs": ["b", "a", "a"]}, "weights"),
    ],
)
def test_a_state_from_other_lengths_or_settings_is_refused(change, named):
    saved = {"lengths": [3, 4, 5], "tokens_per_batch": 8}
    saved |= {"configs": ["a", "a", "b"], "weights": {"a": 2}}
    state = TokenBudgetSampler(**saved).state_dict()
    TokenBudgetSampler(**saved | {"lengths": torch.tensor([3, 4, 5]).int()}).load_state_dict(state)
    with pytest.raises(SettingsError, match=named):
        TokenBudgetSampler(**saved | change).load_state_dict(state)


@pytest.mark.parametrize("change", [{"format": 2}, {"yielded": [[0, 1]]}, {"epoch": None}])
def test_an_unreadable_state_is_refused(change):
    sampler = TokenBudgetSampler([3], 8)
    with pytest.raises(SettingsError, match=next(iter(change))):
        sampler.load_state_dict(sampler.state_dict() | change)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"lengths": [3, 0]}, "lengths"),
        ({"lengths": [3.5]}, "lengths"),
        ({"tokens_per_batch": 0}, "tokens_per_batch"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"rank": "0"}, "rank is '0'"),
        ({"rounding": "up"}, "rounding.*nearest"),
        ({"packed": True, "batch_size_divisor": 2}, "one row"),
        ({"weights": {"a": 1}}, "configs="),
        ({"weights": {"z": 1}, "configs": ["a", "b"]}, r"'z'.*\['a', 'b'\]"),
        ({"weights": {"a": -1}, "configs": ["a", "b"]}, "0 or more"),
    ],
)
def test_impossible_arguments_are_named(arguments, named):
    with pytest.raises(SettingsError, match=named):
        TokenBudgetSampler(**{"lengths": [3, 4], "tokens_per_batch": 8} | arguments)
