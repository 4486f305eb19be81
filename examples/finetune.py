"""Fine-tunes the language model of SmolVLM (or Qwen3-VL) from a cache, and can be resumed.

    mm-assets demo --store smol --model HuggingFaceTB/SmolVLM-256M-Instruct \\
        --set max_source_shards=1    # one shard of six, which takes minutes on a CPU
    python examples/finetune.py --store smol --steps 20

Run it again with more --steps to go on from its checkpoint. If the cache was built with
`teacher_model`, `--distill 0.5` adds a distillation loss.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from mm_assets import (
    ResumableLoader,
    TensorWithExtras,
    TokenBudgetSampler,
    collate,
    freeze_tower,
    model_inputs,
    open_cache,
)


def distillation_loss(logits: torch.Tensor, codes: TensorWithExtras) -> torch.Tensor:
    """KL from the teacher over its top-k tokens and one bucket for all the others."""
    teacher = {name: extra.to(logits.device) for name, extra in codes.extras.items()}
    ids = teacher["teacher_ids"].long()  # (supervised tokens, k)
    theirs = torch.cat([teacher["teacher_logprobs"], teacher["teacher_other_logprob"][:, None]], 1)
    student = logits.float().log_softmax(-1)
    other = student.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    ours = torch.cat([student.gather(1, ids), other], 1)
    # Normalised again, since float16 has rounded the teacher's values.
    target = theirs.float().log_softmax(1)
    return torch.nn.functional.kl_div(ours, target, log_target=True, reduction="batchmean")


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
    cache.verify(tokenizer=AutoTokenizer.from_pretrained(options.model), model=model)
    if options.distill and "teacher_ids" not in cache[0]["extras"]:
        raise SystemExit("--distill needs a cache that was built with teacher_model.")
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
            output = model(**model_inputs(model, batch, codes))
            loss = output.loss
            if options.distill:
                predicting = output.logits[:, :-1][batch["labels"][:, 1:] != -100]
                loss = loss + options.distill * distillation_loss(predicting, codes)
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
    parser.add_argument("--distill", type=float, default=0.0, help="weight of the teacher's loss")
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.pt"))
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    train(parse())
