"""Numbers and users' text, in the form that the page shows them."""

import re

from mm_assets.wording import plain


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}".replace(".0%", "%")


def compact(count: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,}"


def code_span(text: str) -> str:
    """For Markdown, which finds links even in escaped text. The text cannot close it."""
    line = plain(" ".join(text.split()))
    ticks = "`" * (1 + _longest_ticks(line))
    return f"{ticks} {line} {ticks}" if len(ticks) > 1 else f"`{line}`"


def code_block(text: str) -> str:
    fence = "`" * (3 + _longest_ticks(text))
    return f"{fence}text\n{plain(text.strip())}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def clipped(text: str, limit: int) -> str:
    """Keeps both ends, since a trace ends in its answer."""
    if len(text) <= limit + 40:
        return text
    tail = limit // 3
    return f"{text[: limit - tail]} [… {len(text) - limit:,} characters …] {text[-tail:]}"
