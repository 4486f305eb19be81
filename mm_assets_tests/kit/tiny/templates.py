"""Chat templates that behave as those of released checkpoints.

PICTURE stands for one picture, and CLIP for one clip.
"""

_PARTS = (
    "{% macro parts(content, picture='PICTURE', strip=false) %}"
    "{% for part in ([{'type': 'text', 'text': content}] if content is string else content) %}"
    "{% if part.type == 'image' %}{{ picture }}"
    "{% elif part.type == 'video' and picture %}{{ 'CLIP' }}"
    "{% elif part.type == 'text' %}{{ part.text | trim if strip else part.text }}{% endif %}"
    "{% endfor %}{% endmacro %}"
    "{% macro pictures(content) %}"
    "{% for part in content if part.type == 'image' %}{{ 'PICTURE' }}{% endfor %}"
    "{% for part in content if part.type == 'video' %}{{ 'CLIP' }}{% endfor %}{% endmacro %}"
)
_ASK = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
_ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('The roles of user and assistant must alternate.') }}{% endif %}"
)
_SYSTEM = "{% set system = messages[0].role == 'system' %}"
_TURNS = (
    "{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\\n' + parts(m.content) + '<|im_end|>\\n' }}{% endfor %}"
)

QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
CHATML = _PARTS + _TURNS + _ASK
QWEN2 = (
    _PARTS + _SYSTEM + "{% if not system %}"
    "{{ '<|im_start|>system\\nBe of help.<|im_end|>\\n' }}{% endif %}" + _TURNS + _ASK
)
LFM2 = "{{ bos_token }}" + CHATML
SMOLVLM = (
    _PARTS + "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ '' if m.content and m.content[0].type == 'image' else ' ' }}"
    "{{ parts(m.content) + '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
LLAVA = (
    _PARTS + "{% for m in messages %}{{ '' if m.role == 'system' else m.role | upper + ': ' }}"
    "{{ pictures(m.content) }}{% if m.content is string %}{{ m.content + ' ' }}{% endif %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text + ' ' }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
ONEVISION = (
    _PARTS + "{% for m in messages %}{{ '<|im_start|>' + m.role + ' ' + pictures(m.content) }}"
    "{% if m.content is string %}{{ '\\n' + m.content }}{% endif %}"
    "{% for part in m.content if part.type == 'text' %}{{ '\\n' + part.text }}{% endfor %}"
    "<|im_end|>{% endfor %}" + _ASK
)
GEMMA3 = (
    _PARTS
    + _SYSTEM
    + "{{ bos_token }}{% for m in messages[system | int:] %}"
    + _ALTERNATE
    + "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' }}"
    "{% if system and loop.first %}{{ parts(messages[0].content, '') + '\\n\\n' }}{% endif %}"
    "{{ parts(m.content, strip=true) + '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
MISTRAL3 = (
    _PARTS + _SYSTEM + "{{ bos_token }}[SYSTEM_PROMPT]"
    "{{ parts(messages[0].content, '') if system else 'Be of help.' }}[/SYSTEM_PROMPT]"
    "{% for m in messages[system | int:] %}"
    "{% if m.role == 'user' %}[INST]{{ parts(m.content) }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ parts(m.content, '') + eos_token }}"
    "{% else %}{{ raise_exception('No such role here: ' + m.role) }}{% endif %}{% endfor %}"
)
DATED_TEMPLATE = MISTRAL3.replace("PICTURE", "[IMG]").replace(
    "'Be of help.'", """'Be of help. Today is ' + strftime_now("%Y-%m-%d") + '.'"""
)
THINKING_TEMPLATE = (
    _PARTS + "{% set asked = namespace(at=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set asked.at = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role != 'assistant' %}{{ parts(m.content) }}{% else %}"
    "{% set reply = parts(m.content, '') %}{% set thought = '' %}"
    "{% if m.reasoning_content is string %}{% set thought = m.reasoning_content %}"
    "{% elif '</think>' in reply %}"
    "{% set thought = reply.split('</think>')[0].split('<think>')[-1] %}"
    "{% set reply = reply.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "{% if loop.index0 > asked.at and (loop.last or thought) %}"
    "{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' + reply.lstrip('\\n') }}"
    "{% else %}{{ reply }}{% endif %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
).replace("PICTURE", QWEN_PICTURE)


def as_taught(template):
    """With LLaVA's missing stop token, and OneVision's replies opened as its prompt opens them."""
    if "m.role | upper" in template:
        stop = "(eos_token if m.role == 'assistant' else '')"
        return template.replace("part.text + ' '", f"part.text + {stop} + ' '")
    return template.replace("m.role + ' ' + ", "m.role + ' ' * (m.role != 'assistant') + ")
