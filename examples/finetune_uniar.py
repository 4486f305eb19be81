"""Fine-tunes UniAR on a cache's text and on the bits of its generated pictures.

    python examples/finetune_uniar.py --store cache --model ShareLab-SII/UniAR-SFT

Run it in UniAR's own environment, with `pip install ./reader` added.
"""

import argparse
from functools import partial
from itertools import chain, count, islice

import torch
from torch.utils.data import DataLoader
from transformers import AutoProcessor
from uniar import UniARForConditionalGeneration

from mm_assets import (
    TokenBudgetSampler,
    collate,
    freeze_tower,
    match_processor,
    open_cache,
    uniar_loss,
)


def train(options: argparse.Namespace) -> None:
    cache = open_cache(options.store, "train", max_length=options.tokens)
    if not len(cache):
        raise SystemExit(f"No training sample fits --tokens {options.tokens}. Raise it.")
    model = UniARForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    processor = match_processor(AutoProcessor.from_pretrained(options.model), cache)
    cache.verify(tokenizer=processor, model=model)
    freeze_tower(model)
    model.to(options.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)

    sampler = TokenBudgetSampler(cache.lengths, options.tokens)
    to_batch = partial(collate, pad_token_id=cache.pad_token_id)

    def epoch(number: int) -> DataLoader:
        sampler.set_epoch(number)
        return DataLoader(cache, batch_sampler=sampler, collate_fn=to_batch)

    batches = islice(chain.from_iterable(map(epoch, count())), options.steps)
    for step, (batch, codes) in enumerate(batches, 1):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = uniar_loss(model, batch, codes)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} text {loss.text.item():.4f} bits {loss.bits.item():.4f}", flush=True)
    model.save_pretrained(options.output)
    processor.save_pretrained(options.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--store", default=".mm-assets")
    parser.add_argument("--model", default="ShareLab-SII/UniAR-SFT")
    parser.add_argument("--output", default="uniar-tuned")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=8192, help="padded tokens in a batch")
    parser.add_argument("--rate", type=float, default=1e-5, help="learning rate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    train(parser.parse_args())
