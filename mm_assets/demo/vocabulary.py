"""The stand-in's tokenizer: Qwen's pipeline and control tokens around a few hundred merges."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
)

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_TRAINING_TEXT = (
    "system",
    "user",
    "assistant",
    "THOUGHT 0: We generate image after image, and then give the answer.\n\nFinal Answer: yes",
    "Search the graph breadth first from a node. How many edges are on the shortest path?",
    "Take the next node from the queue. Its new neighbours join it; it has none that are new.",
    "The maze has a green start and a red goal. Which moves lead there: up, down, left or right?",
    "A piece of this picture is missing. Try each option in the hole, and see whether it fits.",
    "  So the lines continue across every border, which shows that we reached\n\n    the end.",
)


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=640, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_TRAINING_TEXT, trainer)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    # Added but not special, which is the case that `split_special_tokens` misses.
    tokenizer.add_tokens([AddedToken("<image_gen>", special=False, normalized=False)])
    return tokenizer
