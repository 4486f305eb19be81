import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mm_assets.checkpoints.weights import digest_weights, read_header
from mm_assets.errors import ModelError, SettingsError
from mm_assets.store.contract import differences
from mm_assets_tests.kit.checkpoints import edit_json, edit_tensors
from mm_assets_tests.kit.conversations import converse, model_of

HEAD = "model.visual.bsq_input_proj.linear_fc2.weight"
TOWER_SHARD, HEAD_SHARD = "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def both(folder, **settings):
    model = model_of(folder, **settings)
    return model.contract("tokenizer"), model.contract("encoder")


def changes(before, after):
    return {
        f"{old.kind}.{name}"
        for old, new in zip(before, after, strict=True)
        for name, _, _ in differences(old.identity, new.identity)
    }


def json_edit(name, change):
    return lambda folder: edit_json(folder / name, change)


def tensor_edit(name, change):
    return lambda folder: edit_tensors(folder, name, change)


def test_contracts_record_what_a_reader_needs(uniar):
    tokenizer, encoder = both(uniar)
    config = json.loads((uniar / "config.json").read_text())
    assert tokenizer.identity["special_tokens"]["image_pad"] == config["image_token_id"]
    assert {"pad", "image_gen"} <= tokenizer.identity["special_tokens"].keys()
    assert (tokenizer.identity["family"], tokenizer.identity["merge_size"]) == ("uniar", 2)
    assert encoder.identity["outputs"] == {"codes": {"dtype": "bits", "shape": [4, 4, 64]}}
    rows = config["text_config"]["vocab_size"]
    for details in (tokenizer.details, encoder.details):
        assert (details["revision"], details["untrained"]) == ("unversioned", True)
        assert details["input_embedding_size"] == details["output_embedding_size"] == rows
        assert details["config_vocab_size"] == rows


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"answer_format": "{answer}"}, {"tokenizer.render.answer_format"}),
        ({"marker_format": "<image_gen>"}, {"tokenizer.render.marker_format"}),
        ({"system_prompt": "Hi"}, {"tokenizer.render.system_prompt"}),
        ({"strip_thought_prefixes": True}, {"tokenizer.render.strip_thought_prefixes"}),
        ({"max_pixels": 10**6}, {"tokenizer.processor.max_pixels"}),
        ({"precision": "float32"}, {"encoder.precision"}),
        ({"tower": "bsq_encoder"}, set()),
        ({"max_long_edge": 512, "max_sequence_length": 99, "max_aspect_ratio": 3}, set()),
        ({"profile": "understanding_input_grid16_target"}, set()),
    ],
)
def test_a_setting_changes_only_its_own_leaf(uniar, tmp_path, settings, changed):
    assert changes(both(uniar, memo=tmp_path), both(uniar, memo=tmp_path, **settings)) == changed


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda folder: os.utime(folder / "tokenizer.json"), set()),
        (json_edit("tokenizer_config.json", lambda c: c.update(tokenizer_class="Other")), set()),
        (tensor_edit("lm_head.weight", lambda t: t["lm_head.weight"].add_(1)), set()),
        (tensor_edit(HEAD, lambda t: t[HEAD][0, 0].add_(1)), {"encoder.weights"}),
        (
            json_edit("tokenizer.json", lambda t: t["model"]["merges"].pop()),
            {"tokenizer.text.merges"},
        ),
        (
            json_edit("tokenizer.json", lambda t: t.update(normalizer={"type": "NFKC"})),
            {"tokenizer.text.normalizer.type"},
        ),
        (
            json_edit("preprocessor_config.json", lambda c: c.update(min_pixels=9999)),
            {"tokenizer.processor.min_pixels"},
        ),
        (
            json_edit("preprocessor_config.json", lambda c: c.update(image_std=0.3)),
            {"encoder.pixels.std"},
        ),
    ],
)
def test_an_edit_changes_only_its_own_leaf(uniar, copy_of, tmp_path, edit, changed):
    folder = copy_of(uniar)
    before = both(folder, memo=tmp_path)
    assert changes(both(uniar), before) == set()
    edit(folder)
    assert changes(before, both(folder, memo=tmp_path)) == changed


def test_how_the_weights_are_cut_into_files_changes_nothing(uniar, copy_of):
    folder = copy_of(uniar)
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(path)
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert changes(both(uniar), both(folder)) == set()


def test_the_two_copies_of_the_tower_are_read_apart(uniar, copy_of):
    folder = copy_of(uniar)
    edit_tensors(folder, HEAD, lambda tensors: tensors[HEAD].neg_())
    original, root, copy = (
        converse(model.family).encode(model.family.load_encoder("cpu"))["codes"]
        for model in (model_of(uniar), model_of(folder), model_of(folder, tower="bsq_encoder"))
    )
    assert torch.equal(copy, original)
    assert not torch.equal(root, original)


def test_tokens_need_no_weights_and_codes_no_language_model(uniar, copy_of):
    folder = copy_of(uniar)
    (folder / HEAD_SHARD).write_text(POINTER)
    assert changes(both(uniar), both(folder)) == set()
    for path in folder.glob("*.safetensors"):
        path.unlink()
    contract = model_of(folder).contract("tokenizer")
    assert contract.fingerprint == both(uniar)[0].fingerprint
    assert contract.details["input_embedding_size"] is None


@pytest.mark.parametrize("kept_in", ["tokenizer_config.json", "added_tokens.json"])
def test_a_token_that_tokenizer_json_lacks_is_taken_from_the_other_files(uniar, copy_of, kept_in):
    folder, expected = copy_of(uniar), both(uniar)[0]
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].pop())
    if kept_in == "added_tokens.json":
        edit_json(folder / "tokenizer_config.json", lambda c: c.pop("added_tokens_decoder"))
        marker = expected.identity["special_tokens"]["image_gen"]
        (folder / kept_in).write_text(json.dumps({"<image_gen>": marker}))
    found = model_of(folder).contract("tokenizer")
    assert found.identity["vocab_fingerprint"] == expected.identity["vocab_fingerprint"]
    ours, theirs = (converse(model_of(one).family).rendered for one in (folder, uniar))
    assert ours.input_ids.tolist() == theirs.input_ids.tolist()


def test_added_tokens_json_is_ignored_where_transformers_ignores_it(uniar, copy_of):
    folder = copy_of(uniar)
    size = len(AutoTokenizer.from_pretrained(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<stale>": size}))
    assert len(AutoTokenizer.from_pretrained(folder)) == size
    assert model_of(folder).contract("tokenizer").identity["vocab_size"] == size


def test_without_tokenizer_json_transformers_converts_the_older_files(uniar, copy_of):
    folder = copy_of(uniar)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert changes(both(uniar), both(folder)) == set()


def test_known_contracts_and_arithmetic_sizes_need_no_heavy_import(
    uniar, idefics3, qwen3_vl, tiny, tmp_path
):
    program = """
from pathlib import Path
from mm_assets.encoders.model import Model
from mm_assets.settings.fields import Settings
from mm_assets.io.digests import Memo
memo, uniar, *others = arguments
models = []
for student, teacher in [(uniar, None), *zip(others, others)]:
    models.append(model := Model(Settings(model=student, teacher_model=teacher), Memo(Path(memo))))
    list(map(model.contract, ("tokenizer", "encoder", "teacher"))), model.pinned()
"""
    tokenising = """
print(*heavy & sys.modules.keys())
for model in models[:3]:
    model.family.template(), model.family.geometry.sizing(90, 60, "observation", None)
print(*heavy & sys.modules.keys())
"""
    arguments = list(map(str, (tmp_path, uniar, idefics3, qwen3_vl, tiny("llava"))))
    exec(program, {"arguments": arguments})
    heavy = {"torch", "transformers", "huggingface_hub", "tokenizers"}
    code = f"import sys; arguments, heavy = {arguments}, {heavy}{program}{tokenising}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\ntokenizers\n"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_are_rounded_for_their_digest_as_torch_rounds_them(tmp_path, dtype):
    drawn = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    ties = 1 + torch.arange(-8, 8) / 256
    edges = torch.tensor([0.0, -0.0, 1e-40, 3.4e38, -torch.inf])
    weights = torch.cat([drawn, ties, -ties, edges]).to(dtype)
    save_file({"w": weights}, tmp_path / "stored")
    save_file({"w": weights.bfloat16()}, tmp_path / "rounded")
    stored, rounded = (digest_weights(read_header(tmp_path / n)) for n in ("stored", "rounded"))
    assert stored.rounded_sha256 == rounded.sha256 != stored.sha256


def test_remembered_weights_are_not_hashed_again(uniar, tmp_path, monkeypatch):
    first = model_of(uniar, tmp_path).contract("encoder")
    monkeypatch.delattr("mm_assets.encoders.uniar.family.digest_weights")
    assert model_of(uniar, tmp_path).contract("encoder", fetch=False) == first


@pytest.mark.parametrize("tower", ["root", "bsq_encoder"])
def test_a_checkpoint_that_changes_after_its_contract_is_refused(uniar, copy_of, tower):
    folder = copy_of(uniar)
    model = model_of(folder, tower=tower)
    model.contract("tokenizer"), model.contract("encoder")
    before = model.changed_at()
    path = folder / (TOWER_SHARD if tower == "root" else "bsq_encoder/model.safetensors")
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-2] + b"\1\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert model.changed_at() > before
    for use in (model.family.template, lambda: model.family.load_encoder("cpu")):
        with pytest.raises(ModelError, match=f"{path.name} changed while"):
            use()


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size % (folder / name).stat().st_size)


def drop_marker(folder):
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["added_tokens"].pop())
    edit_json(folder / "tokenizer_config.json", lambda c: c["added_tokens_decoder"].popitem())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / TOWER_SHARD).unlink(), f"has no {TOWER_SHARD}"),
        (lambda folder: (folder / TOWER_SHARD).write_text(POINTER), "Git LFS pointer"),
        (lambda folder: (folder / "tokenizer.json").write_text(POINTER), "Git LFS pointer"),
        (cut(TOWER_SHARD, -1), f"{TOWER_SHARD} is truncated"),
        (cut(TOWER_SHARD, 50), f"{TOWER_SHARD} is truncated"),
        (cut(TOWER_SHARD, 0), f"{TOWER_SHARD} is truncated"),
        (cut("tokenizer.json", 500), "tokenizer.json is truncated"),
        (cut("config.json", 50), "config.json is truncated"),
        (tensor_edit(HEAD, lambda t: t.pop(HEAD)), f"lacks weights of its vision tower: {HEAD}"),
        (tensor_edit(HEAD, lambda t: t.update({HEAD: t[HEAD][:3]})), rf"{HEAD} .* shape \(3, 64\)"),
        (tensor_edit(HEAD, lambda t: t.update({HEAD: t[HEAD].char()})), "stored as I8"),
        (
            json_edit("config.json", lambda c: c.update(model_type="bert")),
            "'bert' is no image-text model",
        ),
        (json_edit("config.json", lambda c: c.update(image_token_id=5)), "image_token_id .* is 5"),
        (json_edit("config.json", lambda c: c.pop("vision_config")), "has no vision_config"),
        (json_edit("config.json", lambda c: c["vision_config"].update(use_bsq=False)), "use_bsq"),
        (json_edit("config.json", lambda c: c["text_config"].update(vocab_size=9)), "is only 9"),
        (
            tensor_edit("lm_head.weight", lambda t: t.update({"lm_head.weight": torch.ones(9, 2)})),
            "output_embedding_size is only 9",
        ),
        (json_edit("preprocessor_config.json", lambda c: c.update(patch_size=14)), "patch_size"),
        (json_edit("preprocessor_config.json", lambda c: c.update(resample=2)), "bicubic"),
        (json_edit("tokenizer_config.json", lambda c: c.pop("pad_token")), "no padding token"),
        (drop_marker, "<image_gen> is not one token"),
    ],
)
def test_a_damaged_checkpoint_gets_a_message_that_names_the_damage(uniar, copy_of, damage, message):
    folder = copy_of(uniar)
    damage(folder)
    with pytest.raises(ModelError, match=message):
        both(folder)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_embeddings_that_are_smaller_than_the_tokenizer_are_refused(request, copy_of, name):
    folder, head = copy_of(request.getfixturevalue(name)), "lm_head.weight"
    edit_tensors(folder, head, lambda tensors: tensors.update({head: tensors[head][:9]}))
    with pytest.raises(ModelError, match="output_embedding_size is only 9"):
        model_of(folder).contract("tokenizer")


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_id(tmp_path):
    model = model_of(tmp_path / "absent")
    assert model.changed_at() == 0
    with pytest.raises(ModelError, match="absent is not a folder"):
        model.contract("tokenizer")


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("uniar", "image_splitting", True),
        ("uniar", "revision", "v2"),
        ("uniar", "max_pixels", 10),
        ("qwen3_vl", "marker_format", "<image_gen>"),
        ("qwen3_vl", "tower", "bsq_encoder"),
        ("idefics3", "profile", "understanding_input_grid16_target"),
        ("idefics3", "max_long_edge", 512),
        ("idefics3", "max_pixels", 10**6),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(request, name, setting, value):
    with pytest.raises(SettingsError, match=setting):
        both(request.getfixturevalue(name), **{setting: value})
