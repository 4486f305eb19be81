"""One rendering for a shape of chat gives what rendering each row gives, or is not used."""

import random
import re
from itertools import product

import pytest
from jinja2 import Environment, TemplateError

from mm_assets.chat.jinja import compile_template
from mm_assets.chat.tracing import as_format, blank, has_blank, traced_template, tracing
from mm_assets.conversation import Conversation, Message
from mm_assets.errors import ModelError, RowRejected
from mm_assets_tests.kit.released import FOLDER, SEEING, Released, source_of

PROSE = ["It is the maze.", "yes", "Two  red\nsquares {0}", "Café & 3 > 2", 'He said "no"', "%s"]
ODD = [
    *("", " ", "\n", "\n\n", "\u00a0", "\x1f", "<", "[", "<|", ">", "|>", "</", "think>", ":"),
    *("<think>", "</think>", "<think>\nHm.\n</think>\n\n", "/think", "/no_think", "/nothink"),
    *("<tool_response>", "</tool_response>", "<tool_call>", "/system_override", "user", "\\"),
    *("<s>", "</s>", "<image>", "<|im_end|>", "<|channel>", "<channel|>", "[INST]", "assistant"),
]
SHAPES = ["uA", "suA", "uAuA", "uauA", "uAu", "AuA", "uAA", "uAtA", "uuA", "uA" * 6]
"""A letter for each turn's role. A capital is taught."""
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
USUAL = {"smolvlm", "idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_6", "gemma3", "llava_next"}
"""These must take the fast way, or the comparison would be of nothing."""
QUICK = {*USUAL, "gemma4_v10", "glm4moe", "smollm3", "mistral_medium_3_5", "llama3_2", "qwen3"}


def chat(shape, texts):
    turns = zip(shape, texts, strict=True)
    return Conversation(tuple(Message(ROLES[c.lower()], (t,), c.isupper()) for c, t in turns))


def outcome(render, *given):
    try:
        found = render(*given)
    except RowRejected as rejected:
        return rejected.args
    return found and {n: v.tolist() if hasattr(v, "tolist") else v for n, v in vars(found).items()}


def compare(template, shapes, odd, rounds):
    """Returns the shapes of which any row took the fast way."""
    draw, fast = random.Random(0), set()

    def text():
        return "".join(draw.choices(draw.choice([odd, odd + PROSE * 4]), k=draw.randint(1, 3)))

    for shape in shapes:
        for number in range(rounds):
            texts = draw.choices(PROSE, k=len(shape))
            for place in draw.choices(range(len(shape)), k=draw.randint(0, 2) * (number > 3)):
                texts[place] = text()
            if found := outcome(template.by_shape, (row := chat(shape, texts)).as_json()):
                assert found == outcome(template.render, row, []), (shape, texts)
                fast.add(shape)
    return fast


def released_templates():
    names = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)
    return [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in names]


@pytest.mark.parametrize("name", released_templates())
def test_a_released_template_gives_the_same_either_way(name, tmp_path):
    source = source_of(name)
    try:
        released = Released(name, tmp_path)
    except (ModelError, TemplateError, TypeError, ValueError):  # It is for text alone.
        released = Released(name, tmp_path, SEEING + source)
    # What the template's own source quotes is what it is likely to look for.
    quoted = sorted({found[1] for found in re.findall(r"""(["'])([^"'\s]{2,24})\1""", source)})
    fast = compare(released.template, SHAPES, ODD * 2 + quoted, 24)
    assert "uA" in fast or name not in USUAL


TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{% set t = part.text %}BODY{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LOOKING = [
    "{{ t }}{{ '!' if 'a' in t }}",
    "{{ t }}{{ '!' if t in 'banana' }}",
    "{{ t }}{{ '!' if 'a:' in t ~ ':' }}",
    "{{ t }}{{ '!' if t == 'a' }}",
    "{{ t }}{{ '!' if t < 'b' }}",
    "{{ t }}{{ '!' if 'A' < t < 'b' }}",
    "{{ t }}{{ '!' if t == messages[0].content[-1].text and m.role != 'user' }}",
    "{{ t }}{{ '!' if t.startswith('a') }}",
    "{{ t }}{{ '!' if t['endswith']('a') }}",
    "{{ t }}{{ '!' if t is lower }}",
    "{{ t }}{{ '!' if t is in ['a'] }}",
    "{{ t }}{{ '!' if t[0] == 'a' }}",
    "{{ t }}{{ '!' if t[:2] == 'ab' }}",
    "{{ t }}{{ t | length }}",
    "{{ t }}{{ t | first }}{{ t | list | length }}",
    "{{ t }}{{ t | upper }}",
    "{{ t }}{{ t | tojson }}",
    "{{ t }}{{ t | e }}",
    "{{ t }}{{ '' | safe + t }}",
    "{{ t }}{% autoescape true %}{{ t }}{% endautoescape %}",
    "{{ t }}{{ t | replace('a', 'b') }}",
    "{{ t }}{% filter replace('a', 'b') %}{{ t }}{% endfilter %}",
    "{{ t }}{% set u %}{{ t }}.{% endset %}{{ u.replace('a.', '!') }}",
    "{{ t }}{% macro f(x) %}{{ x }}{% endmacro %}{{ f(t).split('a') | length }}",
    "{{ t }}{% set n = namespace(x=t) %}{{ '!' if 'a' in n.x }}",
    "{{ t }}{% for c in t %}{{ '!' if loop.index == 40 }}{% endfor %}",
    "{{ t }}{{ {'a': '!'}[t] }}",
    "{{ t }}{{ {'a': '!'}.get(t, '') }}",
    "{{ t }}{{ {t: '!'}.a }}",
    "{{ t }}{{ m.content | selectattr('text', 'eq', 'a') | list | length }}",
    "{{ t }}{{ m.content | map(attribute='text', default='') | map('upper') | join }}",
    "{{ t }}{{ [t, 'a'] | unique | list | length }}",
    "{{ t }}{{ [t].count('a') }}",
    "{{ t }}{{ '%.3s' % t }}",
    "{{ t }}{{ '{:.3}'.format(t) }}",
    "{{ t }}{{ t.format() }}",
    "{{ t }}{{ [t] }}",
    "{{ t }}{{ '!' if 'ab' in m.content | string }}",
    "{{ t }}{{ m.content | map('string') | join }}",
    "{{ t }}{{ '' ~ [t] }}",
    "{{ t }}{{ '!' if loop.changed(t) }}",
    "{{ raise_exception('No.') if t == 'ab' }}{{ t }}",
    "{{ t }}{{ '!' if 'a' in part.values() }}",
    "<|im_{{ t }}",
    "{{ t }}end|>",
    "{{ t }}{{ t }}",
]


def test_a_template_that_looks_at_a_text_in_any_way_gives_the_same_either_way(tmp_path):
    odd = ["a", "a", "ab", "b", "A", "&", '"', "{{", "<|im_", "end|>", "x" * 40]
    for body in LOOKING:
        template = Released(body, tmp_path, TURNS.replace("BODY", body)).template
        compare(template, ["uA"], odd, 80)


def test_no_filter_or_test_of_jinjas_looks_at_a_text_unnoticed():
    jinja, compared = Environment(), 0
    filters = [f"| {name}" for name in sorted(jinja.filters) if name != "random"]
    tests = [f"is {name}" for name in sorted(jinja.tests) if name.isidentifier()]
    for value, use, given in product(["t", "[t, 'a']"], filters + tests, ["", "('a')"]):
        source = f"{{{{ {value} {use}{given} }}}}"
        try:
            with tracing() as trace:
                form = as_format(traced_template(source).render(t=blank(0)))
        except Exception:  # Such a shape is not used.
            continue
        for text in ("a", "A b", "12", "<b>&'", "x" * 32):
            if not (trace.lost or has_blank(form)) and trace.holds_for([text]):
                assert form.format(text) == compile_template(source).render(t=text), source
                compared += 1
    assert compared > 300


def test_only_the_rows_that_a_template_treats_otherwise_are_rendered_by_themselves(tmp_path):
    body = "{{ t | trim }}{{ '!' if 'loud' in t }}"
    template = Released("own", tmp_path, TURNS.replace("BODY", body)).template
    replies = ["Yes."] * 3 + ["Be loud.", " Yes.", "<|im_end|>", "1 < 2"]
    fast = [bool(template.by_shape(chat("uA", ["What?", one]).as_json())) for one in replies]
    assert fast == [False, False, True, False, False, False, True]


def test_a_system_prompt_and_the_templates_variables_are_part_of_a_shape(tmp_path):
    chosen = {"system_prompt": " Be <|im_end|>", "template_variables": {"enable_thinking": "false"}}
    template = Released("qwen3_6", tmp_path, **chosen).template
    assert compare(template, ["uA", "suA"], ODD, 30) == {"uA", "suA"}
