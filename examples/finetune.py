"""A training loop of your own: fine-tunes a language model from a cache, and can be resumed.

    mm-assets demo --store smol --model HuggingFaceTB/SmolVLM-256M-Instruct \\
        --set image_splitting=false --set max_source_shards=1    # takes minutes on a CPU
    python examples/finetune.py --store smol --steps 20

Run it again with more --steps to go on from its checkpoint. The tuned model is saved with a
processor that resizes pictures and writes prompts as the cache did.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets import (
    ResumableLoader,
    TokenBudgetSampler,
    collate,
    freeze_tower,
    match_processor,
    model_inputs,
    open_cache,
)


def train(options: argparse.Namespace) -> None:
    saved = torch.load(options.checkpoint) if options.checkpoint.exists() else {}
    # A resumed run stays on its release, whatever has been built since.
    cache = open_cache(options.store, "train", saved.get("release"), max_length=options.tokens)
    everything = len(open_cache(options.store, "train", cache.release))
    if not len(cache):
        raise SystemExit(
            f"None of the {everything} training samples fits --tokens {options.tokens}. Raise it."
        )
    if left_out := everything - len(cache):
        print(f"Leaving out {left_out} of {everything} samples that are longer than --tokens.")
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    processor = match_processor(AutoProcessor.from_pretrained(options.model), cache)
    cache.verify(tokenizer=processor, model=model)
    model.to(options.device).train()
    freeze_tower(model)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)

    sampler = TokenBudgetSampler(cache.lengths, options.tokens)
    to_batch = partial(collate, pad_token_id=cache.pad_token_id)
    loader = ResumableLoader(cache, sampler, collate_fn=to_batch)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for name in parts if saved else ():
        parts[name].load_state_dict(saved[name])

    step = saved.get("step", 0)
    while step < options.steps:
        for batch, codes in loader:
            loss = model(**model_inputs(model, batch, codes)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            print(f"step {step} loss {loss.item():.4f}", flush=True)
            if step % options.save_every == 0 or step == options.steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                draft = options.checkpoint.with_suffix(".draft")
                torch.save({**state, "step": step, "release": cache.release}, draft)
                draft.replace(options.checkpoint)
            if step == options.steps:
                model.save_pretrained(options.output)
                processor.save_pretrained(options.output)
                return
        loader.set_epoch(loader.epoch + 1)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--store", default=".mm-assets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=1024, help="padded tokens in a batch")
    parser.add_argument("--rate", type=float, default=5e-5, help="learning rate")
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.pt"))
    parser.add_argument("--output", default="smolvlm-tuned", help="folder for the tuned model")
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    train(parse())
