"""A build's rejected rows, and the way out of each reason."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mm_assets.errors import SourceError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.places import RowPlaces
from mm_assets.store.formats.tables import REJECTS, read_table
from mm_assets.store.store import Store
from mm_assets.wording import counted, some

_TEMPLATE = "Replace the chat template in a copy of the checkpoint."
_REFERENCES = "Write each picture once, as <image_start>[reasoning_image_1]<image_end>."
WAYS_OUT = {
    "broken_line": "Mend those lines, and save the file as UTF-8.",
    "empty_text": "Fill the text in, or name the field that holds it in the setting columns.",
    "invalid_text": "Give each text as one string in UTF-8, or name another field in columns.",
    "ambiguous_field": "Name the right field in the setting columns, or remove the other.",
    "unread_field": "Read the field with columns, prompt_template or reply_template, or list it "
    "in ignore_fields.",
    "unfilled_template": "Mend the template, with {% if NAME is defined %} around a field that "
    "some rows lack.",
    "invalid_message": "Give a list of messages, each with a role and its content.",
    "unknown_role": "Use the roles system, user, assistant and tool.",
    "unsupported_media": "Leave out rows with sound, or with a clip in a reply. Name the field "
    "that holds the clips in the setting columns.",
    "placeholder_mismatch": "Check image_placeholder, and name the pictures' field in columns.",
    "nothing_to_learn": "Give each row an assistant's turn that is not switched off. If all rows "
    "are prompts for a model to answer, set layout=prompt_only.",
    "row_too_large": "Remove the large field, or raise max_text_characters or max_references if "
    "the detail names one.",
    "missing_reasoning_reference": _REFERENCES,
    "question_role_anomaly": "A question may refer only to problem_image_N.",
    "unknown_trace_image_role": _REFERENCES,
    "duplicate_reference": _REFERENCES,
    "web_address": "Download the pictures, and give their paths.",
    "unsafe_image_path": "Set image_root to a folder that holds the pictures.",
    "missing_image": "Check the paths, and the settings image_root and columns.",
    "image_too_large": "Make the pictures smaller, or raise max_image_pixels.",
    "undecodable_image": "Copy the pictures again, or save them as PNG or JPEG.",
    "missing_video": "Check the paths, and the settings image_root and columns.",
    "video_too_large": "Cut the clips into shorter files, or make their frames smaller.",
    "undecodable_video": "Copy the clips again, or encode them anew as H.264 in MP4.",
    "invalid_video_range": "Give video_start and video_end in seconds, within the clip, and fps "
    "as a number above zero.",
    "extreme_aspect_ratio": "Crop the pictures, or raise max_aspect_ratio.",
    "processor_refuses_picture": "Crop or resize the pictures.",
    "processor_refuses_clip": "Crop or resize the clips, or give each a row of its own.",
    "model_takes_no_video": "Choose a model that takes video, or leave out the rows with clips.",
    "context_overflow": "Raise max_sequence_length if the model's context allows it, or shorten "
    "those rows.",
    "template_drops_picture": _TEMPLATE,
    "template_drops_reply": _TEMPLATE,
    "template_drops_tools": _TEMPLATE,
    "template_drops_reasoning": "Use a template that writes reasoning, check template_variables, "
    "or list the field in ignore_fields.",
    "template_alters_text": _TEMPLATE,
    "template_refuses_row": _TEMPLATE,
}
"""They hold for any model. `way_out` has better ones for some."""


def way_out(inputs: Inputs, reason: str) -> str:
    """Names only settings that this model takes, and that would make a difference."""
    family = inputs.model.family
    if reason == "context_overflow":
        context = family.context()
        advice = "Shorten those rows, or choose a model with a longer context."
        if context is None or context > (family.settings.max_sequence_length or 0):
            advice = "Raise max_sequence_length" + (f", up to {context}." if context else ".")
        # Where there are caps, the smallest has been tried.
        smaller = None if any(family.geometry.caps) else family.geometry.smaller_images()
        return f"{advice} For rows with images, you can also {smaller}." if smaller else advice
    if WAYS_OUT[reason] == _TEMPLATE and "chat_template" in family.honours:
        is_own = "template_sha256" in family.render_identity()
        if is_own and "<|im_end|>" in family.template_source():
            return "Set chat_template=chatml, or replace the template in a copy of the checkpoint."
    return WAYS_OUT[reason]


def merged_rejects(store: Store, partitions: Sequence[PartitionState]) -> pa.Table:
    tables = [
        read_table(store, partition.file(name)).cast(REJECTS)
        for partition in partitions
        for name in ("row_rejects", "token_rejects")
    ]
    return pa.concat_tables(tables).sort_by([("shard", "ascending"), ("row", "ascending")])


def count_by_config(partitions: Sequence[PartitionState]) -> dict[str, dict[str, Any]]:
    """Accepted and rejected rows, and the reasons, of partitions that are tokenized."""
    configs: dict[str, dict[str, Any]] = {}
    for partition in partitions:
        counts = configs.setdefault(
            partition.shard.config, {"rows": 0, "rejected": 0, "reasons": {}}
        )
        counts["rows"] += partition.receipts["tokenized_rows"].summary["accepted"]
        for stage in ("validated_rows", "tokenized_rows"):
            summary = partition.receipts[stage].summary
            counts["rejected"] += summary["rejected"]
            counts["reasons"] = dict(Counter(counts["reasons"]) + Counter(summary["reasons"]))
    return configs


def all_reasons(configs: Mapping[str, Mapping[str, Any]]) -> Counter[str]:
    return sum((Counter(counts["reasons"]) for counts in configs.values()), Counter())


def reject_rate(accepted: int, rejected: int) -> float:
    return rejected / max(1, accepted + rejected)


def reject_rates(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    return {
        name: reject_rate(one["rows"] + one.get("left_out", 0), one["rejected"])
        for name, one in configs.items()
    }


def require_samples(inputs: Inputs, partitions: Sequence[PartitionState]) -> None:
    configs = count_by_config(partitions)
    if any(counts["rows"] for counts in configs.values()):
        return
    ending = "No row was accepted, so no release was published."
    rows, reasons = sum(partition.facts.rows for partition in partitions), all_reasons(configs)
    if purged := rows - reasons.total():
        ending = f"Excluded and purged: {purged:,} of {counted(rows, 'row')}.\n{ending}"
        if not reasons:
            raise SourceError(ending)
    if not reasons:
        shards = some(list(dict.fromkeys(partition.shard.path for partition in partitions)))
        raise SourceError(f"The source has no rows in {shards}. Check --source.\n{ending}")
    (reason, count), *others = reasons.most_common()
    rejects = merged_rejects(inputs.store, partitions)
    (first,) = rejects.filter(pc.equal(rejects["reason"], reason)).slice(0, 1).to_pylist()
    place = RowPlaces.in_work(inputs, partitions).of(first["shard"], first["row"])
    lines = [
        f"{reason} rejects {count:,} of {counted(rows, 'row')}. {way_out(inputs, reason)}",
        f"The first is {place}: {first['detail'].rstrip('.')}.",
        *([f"The others: {', '.join(f'{n:,} {other}' for other, n in others)}."] if others else []),
    ]
    raise SourceError("\n".join([*lines, ending]))
