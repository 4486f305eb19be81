"""Tiny random checkpoints, saved by transformers itself, and ways to edit one."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

from mm_assets.demo.vocabulary import train_tokenizer

QWEN_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
IDEFICS3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def write_qwen3_vl(
    folder: Path, *, seed: int = 0, template: str = QWEN_TEMPLATE, width: int = 32
) -> Path:
    """It shares the UniAR stand-in's vocabulary."""
    import transformers

    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=train_tokenizer(), pad_token="<|endoftext|>", eos_token="<|im_end|>"
    )
    ids = tokenizer.get_vocab()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen3VLConfig(
        text_config={
            **_TEXT,
            "vocab_size": len(ids) + 7,
            "rope_parameters": rope,
            "hidden_size": width,
        },
        vision_config={
            "depth": 4,
            "deepstack_visual_indexes": [0, 1, 2],
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "num_position_embeddings": 64,
            "out_hidden_size": width,
        },
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
    )
    _save_random(transformers.Qwen3VLForConditionalGeneration(config), folder, seed)
    images = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 64 * 64, "longest_edge": 192 * 192},
        patch_size=16,
        image_mean=[0.5, 0.4, 0.6],
        image_std=[0.5, 0.3, 0.4],
    )
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, template).save_pretrained(folder)
    return folder


def write_idefics3(
    folder: Path,
    *,
    seed: int = 0,
    template: str = IDEFICS3_TEMPLATE,
    scale_factor: int = 2,
    width: int = 32,
) -> Path:
    """Tiles are 64 pixels and 4 pads, and a picture is cut into at most 3 by 3."""
    import transformers

    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=_idefics3_tokenizer(),
        bos_token="<|im_start|>",
        pad_token="<|im_end|>",
        eos_token="<end_of_utterance>",
    )
    ids = tokenizer.get_vocab()
    config = transformers.Idefics3Config(
        text_config={**_TEXT, "model_type": "llama", "vocab_size": len(ids), "hidden_size": width},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 64,
            "patch_size": 16,
        },
        scale_factor=scale_factor,
        image_token_id=ids["<image>"],
        pad_token_id=ids["<|im_end|>"],
    )
    _save_random(transformers.Idefics3ForConditionalGeneration(config), folder, seed)
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 192}, max_image_size={"longest_edge": 64}
    )
    pads = 16 // scale_factor**2
    transformers.Idefics3Processor(images, tokenizer, pads, template).save_pretrained(folder)
    return folder


def edit_json(path: Path, change) -> None:
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder: Path, name: str, change) -> None:
    """Calls `change` on the tensors of the root's file that holds `name`, and saves them."""
    from safetensors.torch import load, save

    for path in folder.glob("*.safetensors"):
        tensors = load(path.read_bytes())
        if name in tensors:
            change(tensors)
            path.write_bytes(save(tensors, metadata={"format": "pt"}))
            return
    raise KeyError(name)


def _save_random(model, folder: Path, seed: int) -> None:
    import torch

    # Larger than the usual initial weights, under which a wrong input barely moves the loss.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = 1.5 * noise / parameter[0].numel() ** 0.5
        else:
            parameter.data = 0.1 * noise + (not name.endswith("bias"))
    model.save_pretrained(folder)


def _idefics3_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    text = ["User: What is in the picture?\n\n", "Assistant: It is the maze.\nFinal Answer: yes"]
    tokenizer.train_from_iterator(text, trainer)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    image = ["<global-img>", "<fake_token_around_image>", "<image>"]
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *places, *image])
    tokenizer.add_special_tokens(["<end_of_utterance>"])
    return tokenizer
