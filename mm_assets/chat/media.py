"""What a model's geometry tells the chat side of a picture. It imports no tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MediaTokens:
    """What stands for an image."""

    markup: str
    pad: str
    repeats: tuple[int, ...]
    """How many each `pad` in the markup stands for. It starts again when it runs out."""
    taught: tuple[str, ...] = ()
    """The control tokens that have a label when the image is part of a taught reply."""
    announcement: tuple[str, str, str] | None = None
    """A text, a control token and a text that come first, and are part of the reply."""
