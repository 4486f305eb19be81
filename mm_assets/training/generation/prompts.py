"""Takes a sample apart into its last prompt and the reference answer.

The tokens before the last reply are not always the prompt of inference. A sample has every taught
reply as the model should write it, while a template may write earlier replies in another way: most
thinking templates drop their reasoning. And a token may span the prompt's end. So the prompt is
written again, and only what stands for its images and clips comes from the stored tokens.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from mm_assets.chat.labels import Rendered
from mm_assets.conversation import IGNORED, Conversation, Media
from mm_assets.encoders.interface import CODES, ENCODERS
from mm_assets.errors import RowRejected
from mm_assets.reader.batches import collate
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.reader.sample import Item, unread
from mm_assets.reader.stored import StoredSample
from mm_assets.training.generation.writing import Writing

_KINDS = ("image", "video")


class Prompt(NamedTuple):
    item: dict[str, Any]
    """As `collate` takes it. It has neither the reply's tokens nor the features of its images."""
    reference: list[int] | None
    """The taught tokens of the last reply, if the sample has one."""
    as_trained: bool = False
    """Whether it could not be written again, and is the stored tokens before the reply."""


def last_prompt(sample: Item, writing: Writing) -> Prompt:
    """`sample` is `cache[i]`, and has not been read."""
    stored = unread(sample, "messages")
    assert stored
    ids, replies = sample["input_ids"].tolist(), sample["reply_spans"]
    if not replies:
        return Prompt(_before(sample, stored, len(ids), ids), None)
    (start, stop), record = replies[-1], stored.record()
    if record["messages"][-1]["role"] == "user":
        with suppress(RowRejected):
            if prompt := _left_open(ids, record, writing):
                return Prompt(_before(sample, stored, len(ids), prompt), None)
    labels = sample["labels"][start:stop]
    prompt = ids[:start] if record["reply_apart"] else None
    if prompt is None:
        with suppress(RowRejected):
            prompt = _written_again(ids, record, writing)
    item = _before(sample, stored, start, prompt or ids[:start])
    return Prompt(item, labels[labels != IGNORED].tolist(), prompt is None)


def left_padded(prompts: Sequence[Prompt], pad: int) -> tuple[dict[str, Any], TensorWithExtras]:
    batch, codes = collate([prompt.item for prompt in prompts], pad)
    ids = [prompt.item["input_ids"] for prompt in prompts]
    return batch | {
        "input_ids": pad_sequence(ids, True, pad, "left"),
        "attention_mask": batch["attention_mask"].flip(1),
        "labels": None,
        ENCODERS: (),  # The caller has compared the tower.
    }, codes


def _before(sample: Item, stored: StoredSample, end: int, ids: list[int]) -> dict[str, Any]:
    """The sample with these ids, and with the media that come before `end` in its own."""
    counts = {kind: sum(one[0][0] < end for one in sample[f"{kind}_spans"]) for kind in _KINDS}
    rows = {
        name: sum(map(len, stored.pieces[name][: sum(counts.values())]))
        // stored.encoding.row_types[name].size
        for name in stored.encoding.outputs
    }
    tokens = torch.tensor(ids)
    return {
        **{name: value for name, value in sample.items() if not name.startswith("rejected_")},
        **dict.fromkeys(("input_ids", "labels"), tokens),
        "generated_sequence_mask": torch.zeros_like(tokens, dtype=torch.bool),
        **{name: sample[name][: counts["image"]] for name in ("image_grid_thw", "image_roles")},
        **{f"{kind}_spans": sample[f"{kind}_spans"][: counts[kind]] for kind in _KINDS},
        "preprocessing": {f"{k}s": sample["preprocessing"][f"{k}s"][: counts[k]] for k in _KINDS},
        "visual_codes_packed": sample["visual_codes_packed"][: rows.pop(CODES)],
        "extras": {name: sample["extras"][name][:count] for name, count in rows.items()},
    }


def _written_again(ids: list[int], record: Mapping[str, Any], writing: Writing) -> list[int] | None:
    whole = _conversation(record)
    taught = [number for number, message in enumerate(whole.messages) if message.taught]
    first = taught[-1]
    # Some templates make one reply of the assistant's turns in a row.
    while len(record["reply_spans"]) < len(taught) and first - 1 in taught:
        first -= 1
    history = tuple(replace(message, taught=False) for message in whole.messages[:first])
    if not history or history[-1].role == "assistant":
        return None
    asked = replace(
        whole,
        messages=history,
        media=whole.media[: sum(len(message.media) for message in history)],
        # A reply with reasoning switches the template to thinking, as it did in training.
        rejected=(*whole.messages[first:], *whole.rejected),
    )
    return _written(asked, whole, ids, record["reply_spans"], writing)


def _left_open(ids: list[int], record: Mapping[str, Any], writing: Writing) -> list[int] | None:
    """The prompt of a chat that goes on after its last reply, and ends with the user's turn."""
    whole = _conversation(record)
    asked = replace(whole, messages=tuple(replace(one, taught=False) for one in whole.messages))
    return _written(asked, whole, ids, record["reply_spans"], writing, to_the_end=True)


def _written(
    asked: Conversation,
    whole: Conversation,
    ids: list[int],
    replies: Sequence[Sequence[int]],
    writing: Writing,
    to_the_end: bool = False,
) -> list[int] | None:
    prompt = writing.render(asked)
    if not prompt.image_spans:
        return prompt.input_ids.tolist()
    rendered = writing.render(whole)
    if len(rendered.reply_spans) != len(replies):
        return None
    edges = list(zip(chain(*rendered.reply_spans), chain(*replies), strict=True))
    if to_the_end:  # As if an empty reply came last.
        edges += [(len(rendered.input_ids), len(ids))] * 2
    return _with_media(prompt, rendered, ids, edges)


def _conversation(record: Mapping[str, Any]) -> Conversation:
    """A sample numbers images and clips apart, and a conversation numbers them as written."""
    media = sorted(
        (spans[0][0], kind, index)
        for kind in _KINDS
        for index, spans in enumerate(record[f"{kind}_spans"])
    )
    numbers = {(kind, index): number for number, (_, kind, index) in enumerate(media)}
    for part in chain.from_iterable(message["content"] for message in record["messages"]):
        if "index" in part:
            part["index"] = numbers[part["type"], part["index"]]
    return Conversation.from_json(record, [Media("", kind=kind) for _, kind, _ in media])


def _with_media(
    prompt: Rendered, whole: Rendered, ids: list[int], edges: Sequence[tuple[int, int]]
) -> list[int] | None:
    """Changes the stored `ids` as `prompt` differs from `whole`, which have a token for an image.

    Between two images, a reply's edge tells where a place of `whole` lies among the stored ids.
    None if the stored ids are not what `whole` has there, as in a cache of an older version.
    """
    result, done, count = list[int](), 0, len(prompt.image_spans)
    for number, ((start, old), (_, new)) in enumerate(
        zip(_between_media(whole), _between_media(prompt), strict=False)
    ):
        if old == new and number < count:
            continue
        shifts = [stored - own for own, stored in edges if start <= own <= start + len(old)]
        if not shifts:
            return None
        head = _shared(old, new)
        if number < count:
            tail = _shared(old[head:][::-1], new[head:][::-1])
            end = len(old) - tail
        else:
            tail, end = 0, max(head, edges[-2][0] - start)
        place, checked = start + shifts[0], max(head - 2, 0)
        if ids[place + checked : place + end] != old[checked:end]:
            return None
        result += ids[done : place + head] + new[head : len(new) - tail]
        done = place + end
    return result


def _between_media(rendered: Rendered) -> list[tuple[int, list[int]]]:
    """Where each stretch starts, and its ids."""
    ids, places = rendered.input_ids.tolist(), [spans[0][0] for spans in rendered.image_spans]
    starts = [0, *(place + 1 for place in places)]
    return [(a, ids[a:b]) for a, b in zip(starts, [*places, len(ids)], strict=True)]


def _shared(one: list[int], other: list[int]) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
