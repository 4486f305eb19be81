"""Qwen3-VL and Idefics3, held to transformers' processors and models."""

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets.encoders.running import devices
from mm_assets.errors import ModelError
from mm_assets.reader.extras import TensorWithExtras
from mm_assets.training.inputs import freeze_tower, model_inputs
from mm_assets_tests.kit.conversations import TURNS, converse, exchange, model_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CASES = [("qwen3_vl", False), ("idefics3", False), ("idefics3", True)]
PICTURES_FIRST = exchange((0,), (1, "so"))


def options(name, splitting):
    return {"do_image_splitting": splitting} if name == "idefics3" else {}


def batch_of(*conversations):
    def padded(rows, value):
        tensors = [torch.from_numpy(row).long() for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    rows = [one.rendered for one in conversations]
    return {
        "input_ids": padded([row.input_ids for row in rows], 0),
        "attention_mask": padded([np.ones_like(row.input_ids) for row in rows], 0),
        "labels": padded([row.labels for row in rows], -100),
        "image_grid_thw": torch.tensor([x.grid for one in conversations for x in one.sizings]),
    }


def codes_of(encoder, *conversations):
    encoded = [one.encode(encoder) for one in conversations]
    outputs = {name: torch.cat([one[name] for one in encoded]) for name in encoded[0]}
    return TensorWithExtras(outputs.pop("codes"), outputs)


@pytest.mark.parametrize(("name", "splitting"), CASES)
@pytest.mark.parametrize(("turns", "system"), [(TURNS, None), (PICTURES_FIRST, "Be brief.")])
def test_ids_equal_the_processors(request, name, splitting, turns, system):
    folder = request.getfixturevalue(name)
    family = model_of(folder, image_splitting=splitting, system_prompt=system).family
    row = converse(family, turns)
    processor = AutoProcessor.from_pretrained(folder)
    expected = row.processed(processor, system, **options(name, splitting))
    assert row.rendered.input_ids.tolist() == expected["input_ids"][0].tolist()


@pytest.mark.parametrize(("name", "splitting"), CASES)
def test_only_the_assistants_words_and_the_end_of_its_turn_are_supervised(request, name, splitting):
    folder = request.getfixturevalue(name)
    model = model_of(folder, image_splitting=splitting)
    row = converse(model.family)
    rendered, tokenizer = row.rendered, AutoProcessor.from_pretrained(folder).tokenizer
    words = "It is  12 the maze.\n\n3\nFinal Answer: yes"
    prompt_end, target = {
        "qwen3_vl": ("<|im_start|>assistant\n", f"{words}<|im_end|>\n"),
        "idefics3": ("\nAssistant:", f" {words}<end_of_utterance>\n"),
    }[name]
    assert tokenizer.decode(rendered.labels[rendered.labels != -100]) == target
    assert tokenizer.decode(rendered.input_ids[: rendered.reply_spans[0][0]]).endswith(prompt_end)
    pad = model.contract("tokenizer").identity["special_tokens"]["image_pad"]
    drawn = [rendered.input_ids[slice(*span)] for span in rendered.image_spans[1]]
    assert np.concatenate(drawn).tolist() == [pad] * row.sizings[1].positions


@pytest.mark.parametrize(("name", "splitting"), CASES)
def test_features_and_loss_equal_those_from_pixels(request, name, splitting):
    folder = request.getfixturevalue(name)
    family = model_of(folder, image_splitting=splitting, precision="float32").family
    row = converse(family)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    batch, codes = batch_of(row), codes_of(family.load_encoder("cpu"), row)
    pixels = row.processed(AutoProcessor.from_pretrained(folder), **options(name, splitting))
    with torch.no_grad():
        live = model(**pixels, labels=batch["labels"])
        cached = model(**model_inputs(model, batch, codes))
    assert codes.shape[1:] == family.outputs["codes"].shape
    assert {"codes", *codes.extras} == set(family.outputs)
    torch.testing.assert_close(
        codes.tensor, torch.cat(live.image_outputs.pooler_output), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(cached.logits, live.logits, atol=1e-4, rtol=1e-4)
    assert cached.loss.item() == pytest.approx(live.loss.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_model_with_a_frozen_tower_takes_two_distributed_steps(request, name):
    folder = request.getfixturevalue(name)
    family = model_of(folder, precision="float32").family
    row = converse(family)
    batch, codes = batch_of(row), codes_of(family.load_encoder("cpu"), row).clone()
    model = AutoModelForImageTextToText.from_pretrained(folder)

    def two_steps(model):
        wrapped = DistributedDataParallel(model, init_sync=False)
        # The fake group cannot reduce. The count of awaited gradients is still the real one.
        wrapped.register_comm_hook(None, noop_hook)
        for _ in range(2):
            wrapped(**model_inputs(wrapped, batch, codes)).loss.backward()

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="finished reduction"):
            two_steps(AutoModelForImageTextToText.from_pretrained(folder))
        freeze_tower(model)
        two_steps(model)
    finally:
        torch.distributed.destroy_process_group()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert {name.split(".")[1] for name in frozen} <= {"visual", "vision_model", "connector"}
    assert frozen == {name for name, weight in model.named_parameters() if weight.grad is None}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.1)])
def test_idefics3_on_cuda_agrees_with_float32_on_the_cpu(idefics3, precision, tolerance):
    exact, found = (
        converse(family).encode(family.load_encoder(device))["codes"].float().cpu()
        for family, device in [
            (model_of(idefics3, precision="float32").family, "cpu"),
            (model_of(idefics3, precision=precision).family, "cuda:0"),
        ]
    )
    assert (found - exact).norm() / exact.norm() < tolerance


def test_idefics3_leaves_its_pixels_as_bytes_until_the_device(idefics3):
    family = model_of(idefics3).family
    row = converse(family)
    prepared = family.load_encoder("cpu").prepare(row.pictures[0], row.requests[0])
    assert prepared.tensors["pixel_values"].dtype == torch.uint8


def test_idefics3_in_bfloat16_stays_close_to_float32(idefics3, monkeypatch):
    monkeypatch.setattr(devices, "_has_bfloat16", lambda _: True)
    exact, rough = (
        converse(family).encode(family.load_encoder("cpu"))["codes"]
        for family in (model_of(idefics3, precision=p).family for p in ("float32", "bfloat16"))
    )
    assert rough.dtype == torch.bfloat16
    assert torch.cosine_similarity(exact, rough.float()).min() > 0.995


def test_model_inputs_refuses_what_would_train_on_the_wrong_thing(qwen3_vl):
    family = model_of(qwen3_vl, precision="float32").family
    row = converse(family)
    model = AutoModelForImageTextToText.from_pretrained(qwen3_vl)
    batch, codes = batch_of(row), codes_of(family.load_encoder("cpu"), row)
    with pytest.raises(ModelError, match="lack the extras deepstack_0"):
        model_inputs(model, batch, codes.tensor)
    with pytest.raises(ModelError, match="image tokens, and codes for 3"):
        model_inputs(model, batch, codes.map(lambda rows: rows[:3]))
    flat = torch.arange(batch["input_ids"].shape[1])[None]
    with pytest.raises(ModelError, match="line of text"):
        model_inputs(model, batch | {"position_ids": flat}, codes)


def test_uniar_gets_codes_only_when_they_divide_among_the_samples(uniar):
    family = model_of(uniar).family
    model = torch.nn.Module()
    model.device = "cpu"
    pad = model_of(uniar).contract("tokenizer").identity["special_tokens"]["image_pad"]
    model.config = type("Config", (), {"model_type": "uniar", "image_token_id": pad})
    row, larger = converse(family), converse(family, sizes=[(300, 300), (64, 64)])

    def inputs(*rows):
        positions = sum(sizing.positions for one in rows for sizing in one.sizings)
        return model_inputs(model, batch_of(*rows), torch.ones(positions, 4, 4, 64))

    packed = torch.ones(sum(sizing.positions for sizing in row.sizings), 128, dtype=torch.uint8)
    with pytest.raises(ModelError, match="still packed"):
        model_inputs(model, batch_of(row), packed)
    given = inputs(row, row)
    assert given.pop("is_vistok_pred") is True
    assert given.pop("online_rollout_codes").shape[1:] == (4, 4, 64)
    assert set(given) == {"input_ids", "attention_mask", "labels", "image_grid_thw"}
    counts = [sum(sizing.positions for sizing in one.sizings) for one in (row, larger)]
    assert counts[0] != counts[1]
    for copies in range(1, 5):
        rows = [larger, *[row] * copies]
        if (counts[1] + copies * counts[0]) % len(rows):
            with pytest.raises(ModelError, match="divide by its samples"):
                inputs(*rows)
        else:
            assert inputs(*rows)["is_vistok_pred"]


@pytest.mark.slow
@pytest.mark.parametrize("splitting", [False, True])
def test_real_smolvlm_gives_the_processors_ids_and_the_loss_from_pixels(splitting):
    family = model_of(SMOLVLM, image_splitting=splitting, precision="float32").family
    row = converse(family, sizes=[(900, 200), (100, 450)])
    pixels = row.processed(AutoProcessor.from_pretrained(SMOLVLM), do_image_splitting=splitting)
    assert row.rendered.input_ids.tolist() == pixels["input_ids"][0].tolist()
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    batch, codes = batch_of(row), codes_of(family.load_encoder("cpu"), row)
    with torch.no_grad():
        live = model(**pixels, labels=batch["labels"])
        cached = model(**model_inputs(model, batch, codes))
    features = torch.cat(live.image_outputs.pooler_output)
    torch.testing.assert_close(codes.tensor, features, atol=5e-3, rtol=1e-3)
    assert cached.loss.item() == pytest.approx(live.loss.item(), abs=1e-4)
