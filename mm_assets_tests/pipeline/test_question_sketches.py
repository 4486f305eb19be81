"""A row's sketch spares reading its question, and never hides a copy."""

import random

import numpy as np

from mm_assets.conversation import Conversation, Message
from mm_assets.pipeline.matching.questions import QuestionIndex, sketch_of

WORDS = [*(f"w{n}" for n in range(300)), "+", "-3", "<image>", "É", "\uff21", "中", "it's", "A_b"]


def test_every_row_that_repeats_a_question_shares_a_hash_with_the_index_and_few_others_do():
    draw = random.Random(0)

    def words(most):
        return draw.choices(WORDS, k=draw.randint(1, most))

    def quoting(question):
        start = draw.randrange(len(question))
        said = [*words(9), *question[start : start + draw.randint(11, 15)], *words(3)]
        cut = draw.randrange(len(said))
        return draw.choice([[said], [said[:cut], said[cut:]], [question], [words(5), question]])

    known = [words(40) for _ in range(50)]
    index = QuestionIndex(([" ".join(question)], []) for question in known)
    copies = [[" ".join(t).upper() for t in quoting(draw.choice(known))] for _ in range(1000)]
    others = [[" ".join(words(40)), "Why not?"] for _ in range(200)]

    def shares(turns):
        row = Conversation(tuple(Message("user", (turn,)) for turn in turns))
        return np.isin(sketch_of(row), index.sketch).any()

    repeating = [row for row in copies if index.find([row])[0]]
    assert len(repeating) > 500
    assert all(map(shares, repeating))
    assert sum(map(shares, others)) < 3
