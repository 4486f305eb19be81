"""Counts, lists and users' text, as every message gives them."""

import re
from collections.abc import Sequence

WITHHELD = "(withheld)"
"""What an export has in the place of a host, a local path or a condition."""

# Joiners (U+200C, U+200D) and variation selectors are not here, since scripts and emoji need them.
_UNSEEN = re.compile(
    r"(?P<flag>\U0001f3f4[\U000e0061-\U000e007a]{2}[\U000e0030-\U000e007a]{1,4}\U000e007f)|["
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029"  # controls, and separators of lines
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f"  # directions
    r"\xad\u200b\u2060-\u2065\ufeff\ufff9-\ufffb\U0001d173-\U0001d17a"  # no width
    r"\u115f\u1160\u3164\uffa0"  # blank letters
    r"\U000e0000-\U000e007f"  # tags, which hide text unless they spell a flag such as Scotland's
    r"\ud800-\udfff]"  # halves of surrogate pairs
)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted_media(images: int, clips: int) -> str:
    """Empty if there are none."""
    return " and ".join(counted(n, noun) for n, noun in ((images, "image"), (clips, "clip")) if n)


def time_range(start: float | None, end: float | None) -> str:
    if start is None and end is None:
        return "uncut"
    return f"from {start or 0:g} s to {'its end' if end is None else f'{end:g} s'}"


def timed_frames(frames: Sequence[int], seconds: Sequence[float]) -> str:
    each = (f"{frame} at {time:.2f} s" for frame, time in zip(frames, seconds, strict=True))
    return f"{counted(len(frames), 'frame')}: {', '.join(each)}"


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """Text that can be written as UTF-8, even if it holds half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def plain(value: object) -> str:
    """With an escape for each character that would steer a screen, or hide from its reader."""
    return _UNSEEN.sub(lambda match: match["flag"] or ascii(match[0])[1:-1], str(value))
