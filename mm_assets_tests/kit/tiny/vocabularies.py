"""Small tokenizers of three kinds. Each gives its tokens' roles too, such as `eos_token`."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

_TEXT = [
    "system\nBe of help. user\nWhat is in the picture?\n\nassistant\nIt is the maze.\n\n\n",
    "USER: Describe this image and that one. ASSISTANT: There are two red squares on the left. ",
    "User: Which of these is larger, and why?\nAssistant: The answer is the first.\nmodel\nyes no",
]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def qwen() -> tuple[Tokenizer, dict]:
    tokenizer = _byte_level()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    thinking = ("<think>", "</think>")
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in thinking])
    return tokenizer, {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}


def chatml() -> tuple[Tokenizer, dict]:
    tokenizer, roles = qwen()
    return tokenizer, {**roles, "bos_token": "<|startoftext|>"}


def lfm2() -> tuple[Tokenizer, dict]:
    tokenizer, roles = chatml()
    return _with_bos(tokenizer, roles)


def smollm() -> tuple[Tokenizer, dict]:
    tokenizer = _byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    roles = {"bos_token": "<|im_start|>", "pad_token": "<|im_end|>"}
    return tokenizer, {**roles, "eos_token": "<end_of_utterance>"}


def mistral() -> tuple[Tokenizer, dict]:
    tokenizer = _byte_level()
    tokenizer.add_special_tokens(["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"])
    return _with_bos(tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})


def llama() -> tuple[Tokenizer, dict]:
    tokenizer = _pieces(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Strip(" ", left=1)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return _with_bos(tokenizer, roles)


def gemma() -> tuple[Tokenizer, dict]:
    tokenizer = _pieces(["<pad>", "<eos>", "<bos>", "<unk>"], newlines=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    return _with_bos(tokenizer, roles)


def _byte_level() -> Tokenizer:
    tokenizer = Tokenizer(BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, trim_offsets=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(vocab_size=400, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*_TEXT, "a\n\nb"], trainer)
    return tokenizer


def _pieces(first: list[str], *, newlines: bool = False) -> Tokenizer:
    """As SentencePiece: a word holds the space before it, and unknown letters become bytes."""
    learner = Tokenizer(BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    letters = [chr(code) for code in range(33, 127)]
    trainer = BpeTrainer(vocab_size=240, initial_alphabet=letters, show_progress=False)
    learner.train_from_iterator(" ".join(_TEXT).split(), trainer)
    learnt = json.loads(learner.to_str())["model"]
    pieces = [*first, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    merges = [tuple(pair) for pair in learnt["merges"]]
    if newlines:
        pieces += ["\n", "\n\n", "\n\n\n"]
        merges += [("\n", "\n"), ("\n\n", "\n"), ("\n", "\n\n")]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(first)
    return tokenizer


def _with_bos(tokenizer: Tokenizer, roles: dict) -> tuple[Tokenizer, dict]:
    bos = roles["bos_token"]
    tokenizer.add_special_tokens([bos])
    known = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = TemplateProcessing(f"{bos} $A", f"{bos} $A {bos}:1 $B:1", known)
    return tokenizer, roles
