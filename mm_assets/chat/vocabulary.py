"""A checkpoint's tokenizer, set up so that only a template can produce a control token."""

import json
import re
import uuid
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from mm_assets.chat.words import Words, goes_by_words
from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.checkpoints.files import TEXT_FILES
from mm_assets.errors import ModelError
from mm_assets.io.digests import digest_json

_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_SHORT_RUN = 80


class TextRun(NamedTuple):
    """A text, with the control tokens that it follows and precedes."""

    text: str
    after: str | None = None
    before: str | None = None
    placed: bool = False
    """Whether its tokens' places are wanted, which takes half as long again."""


class Encoded(NamedTuple):
    ids: list[int]
    offsets: Sequence[tuple[int, int]]
    """Each token's first character and last plus one, if the run is `placed`."""
    shift: int
    """What turns an offset into a place in the run's text."""


class Vocabulary:
    """Control tokens are the tokenizer's special tokens and those in `structural`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        structural: Iterable[str] = (),
        loaded: Any = None,
        opening: Sequence[int] = (),
    ) -> None:
        """`loaded` is transformers' tokenizer, and `opening` what it puts before a text."""
        config = checkpoint.optional_json("tokenizer_config.json")
        declared = checkpoint.optional_json("special_tokens_map.json") | config
        self.class_name = str(config.get("tokenizer_class") or "PreTrainedTokenizerFast")
        self.opening, self.structural = list(opening), list(structural)
        self.named = {
            name: _content(token)
            for name, token in (loaded.special_tokens_map if loaded else declared).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        """`pad_token`, `bos_token` and the like."""

        if loaded:
            self._tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
            self.named.setdefault("pad_token", self.named.get("eos_token", ""))
        else:
            self._tokenizer = _load(checkpoint, config)
            _add_declared_tokens(self._tokenizer, checkpoint, config)
        special = {*self.structural, *self.named.values(), *_listed_special_tokens(declared)}
        added = self._tokenizer.get_added_tokens_decoder()
        self._tokenizer.add_special_tokens(
            [
                AddedToken(token.content, special=True, **_flags(token))
                for token in added.values()
                if token.content in special and not token.special
            ]
        )
        self.controls = {
            token.content: id_
            for id_, token in added.items()
            if token.special or token.content in special
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Despite its name, this makes special tokens in a text come out as ordinary characters.
        self._tokenizer.encode_special_tokens = True
        # It adds no token here, and would trim the offsets that labels are placed by.
        self._tokenizer.post_processor = None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._saved = self._tokenizer.to_str()
        self._flags = {token.content: _flags(token) for token in added.values()}
        # A text after a token may be split otherwise than one at the start, as under Metaspace.
        # These stand in for that token, and no text can hold them.
        self._leads = {normalized: uuid.uuid4().hex for normalized in (False, True)}
        used = {self._flags[token]["normalized"] for token in self.controls}
        self._tokenizer.add_tokens([AddedToken(self._leads[n], normalized=n) for n in used])
        # A row's texts come again for each cap that is tried, and role names in every row.
        self._recent, self._short = (lru_cache(n)(self._marked) for n in (256, 2**14))
        encode = self._tokenizer.encode_batch_fast
        ids_of = lru_cache(256)(lambda word: encode([word], add_special_tokens=False)[0].ids)
        self._words = Words(ids_of) if goes_by_words(self._tokenizer) else None

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def stop_tokens(self, ids: Sequence[int]) -> list[str]:
        """The control tokens among `ids`, or else the tokenizer's own end, which comes first."""
        by_id = {id_: token for token, id_ in self.controls.items()}
        own = self.named.get("eos_token", "")
        stops = [by_id[id_] for id_ in ids if id_ in by_id] or [own] * (own in self.controls)
        return sorted(stops, key=lambda token: token != own)

    def split(self, markup: str) -> list[str]:
        """Text and control tokens by turns, starting and ending with a text that may be empty."""
        return self._control.split(markup)

    def encode(self, run: TextRun) -> Encoded:
        """The ids that it has between its control tokens, within a longer text."""
        (whole, shift), own = self._in_context(run), slice(bool(run.after), None)
        call = self._tokenizer.encode_batch if run.placed else self._tokenizer.encode_batch_fast
        (encoding,) = call([whole], add_special_tokens=False)
        return Encoded(encoding.ids[own], encoding.offsets[own] if run.placed else (), shift)

    def marked(
        self, texts: Sequence[str], marks: Sequence[int], after: str | None, before: str | None
    ) -> tuple[bytes, bytes]:
        """The 32-bit ids of a run of texts, and for each token the highest mark of its texts."""
        rest = b""
        if self._words:
            if len(texts) == 1:
                ids = self._words.ids(texts[0])
                return ids, bytes(marks) * (len(ids) // 4)
            first, rest = self._words.after_first(texts[-1])
            texts = [*texts[:-1], first]
        encode = self._short if sum(map(len, texts)) < _SHORT_RUN else self._recent
        ids, found = encode(tuple(texts), tuple(marks), after, before)
        return ids + rest, found + bytes(marks[-1:]) * (len(rest) // 4)

    def decode(self, ids: np.ndarray) -> str:
        return self._tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def identity(self) -> dict[str, Any]:
        identity = tokenizer_identity(Tokenizer.from_str(self._saved))
        opening = {"opening": self.opening} if self.opening else {}
        return identity | {"control_tokens": digest_json(self.controls), **opening}

    def _marked(
        self, texts: tuple[str, ...], marks: tuple[int, ...], after: str | None, before: str | None
    ) -> tuple[bytes, bytes]:
        placed = len({*marks}) > 1
        ids, offsets, shift = self.encode(TextRun("".join(texts), after, before, placed))
        found = bytes(marks[:1]) * len(ids)
        if placed:
            each = b"".join([bytes([m]) * len(text) for m, text in zip(marks, texts, strict=True)])
            moved = bytes(-shift) + each if shift < 0 else each[shift:]
            found = bytes([max(moved[start:stop], default=0) for start, stop in offsets])
        return array("i", ids).tobytes(), found

    def _in_context(self, run: TextRun) -> tuple[str, int]:
        """What to tokenise, and what turns a place in that into one in the run's text."""
        text, after, before, _ = run
        if before and self._flags[before]["lstrip"]:
            text = text.rstrip()
        if not after:
            return text, 0
        flags = self._flags[after]
        whole = self._leads[flags["normalized"]] + (text.lstrip() if flags["rstrip"] else text)
        return whole, len(text) - len(whole)


def tokenizer_identity(tokenizer: Tokenizer) -> dict[str, Any]:
    """What decides a text's ids, spelled the same whichever library version saved the file."""
    saved = json.loads(tokenizer.to_str())
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    model = saved["model"]
    # Only a unigram model's entries hold more than the map does: their scores.
    rules = [model.pop("merges", None), model["vocab"] if model["type"] == "Unigram" else None]
    matching = {
        token["content"]: [token[flag] for flag in _MATCHING_FLAGS]
        for token in saved["added_tokens"]
    }
    return {
        "vocab_size": max(vocabulary.values(), default=-1) + 1,
        "vocab_fingerprint": digest_json(vocabulary),
        "text": {
            "model": {name: value for name, value in model.items() if value and name != "vocab"},
            "merges": digest_json(rules),
            "added_tokens": digest_json(matching),
            "normalizer": saved["normalizer"],
            "pre_tokenizer": _without_offsets(saved["pre_tokenizer"]),
        },
    }


def _load(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Tokenizer:
    if not checkpoint.files.has("tokenizer.json"):
        return _convert_with_transformers(checkpoint)
    text = checkpoint.text("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(
            f"{checkpoint}/tokenizer.json is truncated, or not a tokenizer ({error}). "
            "Download it again."
        ) from error
    if config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        # transformers 5 puts this in place of the file's pre-tokeniser (SmolVLM's also splits
        # digits off), and a cache must hold the ids that the model will be prompted with.
        prefix_space = bool(config.get("add_prefix_space"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    return tokenizer


def _convert_with_transformers(checkpoint: Checkpoint) -> Tokenizer:
    files = checkpoint.files
    if not (files.has("tokenizer.model") or (files.has("vocab.json") and files.has("merges.txt"))):
        raise ModelError(f"{checkpoint} has no tokenizer.json. Copy the model's tokenizer into it.")
    from transformers import AutoTokenizer, PreTrainedConfig

    paths = [files.path(name) for name in TEXT_FILES if files.has(name)]
    try:
        # A blank config keeps transformers from looking up a model type that it may not know.
        loaded = AutoTokenizer.from_pretrained(
            paths[0].parent, config=PreTrainedConfig(), trust_remote_code=False
        )
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise ModelError(
            f"{checkpoint} has no tokenizer.json, and transformers cannot make one ({error}). "
            "Copy the model's tokenizer.json into it."
        ) from error
    return loaded.backend_tokenizer


def _add_declared_tokens(
    tokenizer: Tokenizer, checkpoint: Checkpoint, config: Mapping[str, Any]
) -> None:
    """Adds the tokens that only tokenizer_config.json knows, or else added_tokens.json."""
    if "added_tokens_decoder" in config:
        declared = {int(id_): entry for id_, entry in config["added_tokens_decoder"].items()}
    else:
        legacy = checkpoint.optional_json("added_tokens.json")
        declared = {int(id_): {"content": content} for content, id_ in legacy.items()}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for id_, entry in sorted(declared.items()):
        content = entry["content"]
        if content not in known:
            flags = {flag: entry[flag] for flag in (*_MATCHING_FLAGS, "special") if flag in entry}
            tokenizer.add_tokens([AddedToken(content, **flags)])
        if tokenizer.token_to_id(content) != id_:
            raise ModelError(
                f"The tokenizer files of {checkpoint} disagree: {content} has the ids {id_} and "
                f"{tokenizer.token_to_id(content)}. Save the tokenizer again."
            )


def _listed_special_tokens(config: Mapping[str, Any]) -> Iterator[str]:
    for name in ("additional_special_tokens", "extra_special_tokens"):
        tokens = config.get(name) or []
        yield from map(_content, tokens.values() if isinstance(tokens, dict) else tokens)
    for entry in config.get("added_tokens_decoder", {}).values():
        if entry.get("special"):
            yield entry["content"]


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _flags(token: AddedToken) -> dict[str, bool]:
    return {flag: getattr(token, flag) for flag in _MATCHING_FLAGS}


def _without_offsets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_offsets(item) for key, item in value.items() if key != "trim_offsets"}
    return [_without_offsets(item) for item in value] if isinstance(value, list) else value
