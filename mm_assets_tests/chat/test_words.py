"""Ids that are put together from remembered words are the tokenizer's own."""

import random
from array import array

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import BPE

from mm_assets.chat.words import PATTERNS, Words, goes_by_words
from mm_assets_tests.kit.tiny import vocabularies

BITS = [
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u2003", "\u3000", "\x85", "\x1f"),
    *(
        "the",
        "The",
        "HE",
        "'s",
        "'",
        "s",
        "7",
        "1234",
        ".",
        "/",
        "<think>",
        "<",
        "\u180e",
        "\u200b",
    ),
    *("e", "\u0301", "é", "\u1100", "\u1161", "中文", "🙂", "\u2000"),
]


def splitting(pattern):
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    split = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    return pre_tokenizers.Sequence([*split, bytes_])


def showing_cuts(pattern):
    """Any two bytes merge, so that a cut that moves changes the ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in alphabet for second in alphabet]
    vocabulary = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(BPE(vocabulary, merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), splitting(pattern)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def differing(tokenizer):
    draw, words = random.Random(0), Words(lambda text: tokenizer.encode(text).ids)
    texts = ("".join(draw.choices(BITS, k=draw.randint(1, 12))) for _ in range(3000))
    return [t for t in texts if array("i", words.ids(t)).tolist() != tokenizer.encode(t).ids]


@pytest.mark.parametrize("name", ["GPT-2", *PATTERNS])
def test_each_known_pattern_keeps_words_apart(name):
    tokenizer = showing_cuts(PATTERNS.get(name))
    assert (goes_by_words(tokenizer), differing(tokenizer)) == (True, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda one: setattr(one, "pre_tokenizer", splitting(r"\S+ ?|\s")),
        lambda one: setattr(one, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
        lambda one: setattr(one, "normalizer", normalizers.Strip()),
        lambda one: one.add_tokens(["s the", ". ", "e "]),
        lambda one: one.add_tokens([AddedToken("The", rstrip=True)]),
    ],
)
def test_a_tokenizer_that_looks_across_words_is_asked_about_whole_texts(change):
    change(tokenizer := showing_cuts(None))
    assert (goes_by_words(tokenizer), bool(differing(tokenizer))) == (False, True)


def test_which_kinds_of_tokenizer_go_by_words():
    kinds = (vocabularies.qwen, vocabularies.smollm, vocabularies.llama, vocabularies.gemma)
    assert [goes_by_words(kind()[0]) for kind in kinds] == [True, True, False, False]
