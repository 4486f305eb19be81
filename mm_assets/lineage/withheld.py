"""A sample's metadata as an export has it.

A picture's column that is left beside the conversation is metadata, and has the picture's path.
"""

import re
from dataclasses import replace
from typing import Any

from mm_assets.sources.pictures.values import is_media_name, is_picture_name
from mm_assets.sources.validation import ValidRow
from mm_assets.wording import WITHHELD

_PLACE = re.compile(r"(/|~\w*/|\\\\|[a-z]:[/\\]|(?!https?:|hf:)\w+://).*", re.IGNORECASE)


def without_paths(value: Any) -> Any:
    """Without the absolute paths and bucket URLs of media. Other text may be a row's answer."""
    if isinstance(value, list):
        return list(map(without_paths, value))
    if isinstance(value, dict):
        # A cell of `datasets`, whose downloads have no suffix.
        if value.keys() == {"bytes", "path"} and _PLACE.fullmatch(str(value["path"])):
            return value | {"path": WITHHELD}
        return {name: without_paths(one) for name, one in value.items()}
    is_place = isinstance(value, str) and _PLACE.fullmatch(value)
    return WITHHELD if is_place and (is_picture_name(value) or is_media_name(value)) else value


def as_exported(row: ValidRow) -> ValidRow:
    metadata = without_paths(row.conversation.metadata)
    if metadata == row.conversation.metadata:
        return row
    return replace(row, conversation=replace(row.conversation, metadata=metadata))
