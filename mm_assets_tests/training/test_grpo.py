"""With one seed, GRPO from a cache makes the completions and the weights that pixels give."""

import re

import pytest
import torch
from peft import get_peft_model
from transformers import AutoProcessor, AutoTokenizer, Qwen2Config, Qwen2ForSequenceClassification
from trl import GRPOTrainer

from mm_assets import open_cache
from mm_assets.errors import SettingsError
from mm_assets_tests.kit.beside import on_two_ranks
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.clip_trial import ROWS as CLIP_ROWS
from mm_assets_tests.kit.clip_trial import frames_of, stock_row, with_clips
from mm_assets_tests.kit.grpo import Reward, from_cache, from_pixels, write_prompts
from mm_assets_tests.kit.released import source_of
from mm_assets_tests.kit.trainers import assert_same_moves, load, lora, trained

slow = pytest.mark.slow
OFF_POLICY = {"beta": 0.5, "num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
UNUSUAL = {
    "router_aux_loss_coef": 0.5,
    "top_entropy_quantile": 0.5,
    "entropy_coef": 0.1,
    "temperature": 0.7,
    "repetition_penalty": 1.3,
    "importance_sampling_level": "sequence",
    "loss_type": "grpo",
    "steps_per_generation": 2,
    "cast_lm_head_to_fp32": True,
    "cache_implementation": "static",
    "pad_to_multiple_of": None,
}


@pytest.fixture(scope="module")
def prompts(tiny, tmp_path_factory):
    built = {}

    def build(model_type, **settings):
        if (key := (model_type, *settings.values())) not in built:
            built[key] = write_prompts(tmp_path_factory.mktemp("prompts"), tiny(model_type))
            built[key].build(precision="float32", **settings)
        return built[key]

    return build


def tower_calls(trainer):
    calls = []
    for model in filter(None, (trainer.model, trainer.ref_model)):
        for name, module in model.named_modules():
            if re.search(r"vis.*\.0\.mlp$", name):
                module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def assert_same_run(ours, theirs, **options):
    calls = tower_calls(ours), tower_calls(theirs)
    results = []
    for trainer in (ours, theirs):
        torch.manual_seed(1)
        results.append(trained(trainer, **options))
    (found,), (expected,) = ours.reward_funcs, theirs.reward_funcs
    assert found.calls == expected.calls
    assert len({tuple(ids) for call in found.calls for ids in call["completion_ids"]}) > 4
    assert_same_moves(*results)
    assert (bool(calls[0]), bool(calls[1])) == (False, True)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("smolvlm", OFF_POLICY),
        pytest.param("qwen2_5_vl", OFF_POLICY | ONE_BY_ONE, marks=slow),
        pytest.param(
            "qwen3_vl", {"dataloader_num_workers": 1, "log_completions": True}, marks=slow
        ),
        pytest.param("gemma3", {"loss_type": "grpo"}, marks=slow),
        pytest.param("qwen3_vl_moe", UNUSUAL, marks=slow),
        pytest.param(
            "smolvlm",
            {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3},
            marks=slow,
        ),
    ],
)
def test_full_fine_tuning(prompts, model_type, options):
    chats = prompts(model_type)
    assert_same_run(from_cache(chats, **options), from_pixels(chats, **options))


@pytest.mark.parametrize(
    ("model_type", "tuned"), [("qwen2_5_vl", False), pytest.param("smolvlm", True, marks=slow)]
)
def test_lora_and_evaluation(prompts, model_type, tuned):
    chats = prompts(model_type)

    def own():
        config = lora(exclude_modules=".*(visual|vision_model|connector).*")
        if not tuned:
            return {"peft_config": config}
        torch.manual_seed(0)
        config.init_lora_weights = False
        return {"model": get_peft_model(load(chats.model), config)}

    options = OFF_POLICY | {"eval_strategy": "steps", "eval_steps": 4}
    ours, theirs = from_cache(chats, own(), **options), from_pixels(chats, own(), **options)
    assert_same_run(ours, theirs)
    found, expected = (one.state.log_history[-2] for one in (ours, theirs))
    for name in ("eval_loss", "eval_reward", "eval_kl", "eval_entropy"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5)


@slow
def test_the_projector_is_trained_under_the_cut(prompts):
    chats = prompts("qwen2_5_vl", cut="tower")
    ours, theirs = from_cache(chats, beta=0.5), from_pixels(chats, cut="tower", beta=0.5)
    assert_same_run(ours, theirs)
    assert any(w.requires_grad for name, w in ours.model.named_parameters() if "merger" in name)


@slow
def test_a_run_resumes_in_its_second_epoch_as_the_stock_one_does(prompts, tmp_path):
    chats = prompts("smolvlm")
    options = {"max_steps": 7, "save_strategy": "steps", "save_steps": 5, "output_dir": tmp_path}
    whole = from_cache(chats, **options)
    whole.train()
    ours, theirs = from_cache(chats, **options), from_pixels(chats, **options)
    assert_same_run(ours, theirs, resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert ours.reward_funcs[0].calls == whole.reward_funcs[0].calls[5:]
    with pytest.raises(SettingsError, match="num_generations was 2 and is 4"):
        from_cache(chats, num_generations=4, **options).train(str(tmp_path / "checkpoint-5"))


@slow
def test_a_step_in_which_every_completion_is_masked(prompts):
    options = {"mask_truncated_completions": True, "max_completion_length": 1, "max_steps": 1}
    trainer = from_cache(prompts("smolvlm"), **options)
    assert trained(trainer) == {}
    assert trainer.state.log_history[-1]["completions/clipped_ratio"] == 1


@slow
def test_completions_end_at_the_token_of_the_template_that_the_build_chose(tiny, tmp_path):
    template = "{% for m in messages %}{{ m.content[-1].text }}{% endfor %}"
    chats = write_prompts(tmp_path, tiny("qwen2_5_vl"))
    chats.build(precision="float32", chat_template="chatml")
    model, processor = load(chats.model), AutoProcessor.from_pretrained(chats.model)
    processor.chat_template, processor.tokenizer.eos_token = template, "<|endoftext|>"
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    trainer = from_cache(
        chats, {"model": model, "processing_class": processor}, generation_kwargs=None
    )
    ids = processor.tokenizer.convert_tokens_to_ids
    assert ids("<|im_end|>") in trainer.generation_config.eos_token_id
    assert set(ids(["<|image_pad|>", "<|video_pad|>"])) <= {
        *trainer.generation_config.suppress_tokens
    }


@pytest.mark.parametrize(
    ("own", "options", "named"),
    [
        ({}, {"use_vllm": True}, "use_vllm: vLLM"),
        ({}, {"use_transformers_continuous_batching": True}, "continuous_batching"),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, "template_variables="),
        ({"tools": [len]}, {}, "cannot use tools"),
        ({"rollout_func": len}, {}, "rollout_func"),
        ({"environment_factory": dict}, {}, "environment_factory"),
        ({"tokens_per_batch": 500}, {}, "tokens_per_batch"),
        ({"packed": True}, {}, "packed"),
        ({"reward_funcs": lambda completions, images, **_: []}, {}, "takes images"),
        ({"reward_funcs": [Reward(), lambda answer, **_: []]}, {}, "takes answer, .* solution"),
    ],
)
def test_what_cannot_work_is_refused_by_name(prompts, own, options, named):
    with pytest.raises(SettingsError, match=named):
        from_cache(prompts("smolvlm"), own, **options)


def reward_model(chats, folder, template):
    tokenizer = AutoTokenizer.from_pretrained(chats.model, bos_token="<|im_start|>")
    tokenizer.chat_template = source_of(template)
    sizes = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    config = Qwen2Config(vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, **sizes)
    config.num_labels, config.initializer_range = 1, 0.5
    torch.manual_seed(0)
    for part in (tokenizer, Qwen2ForSequenceClassification(config)):
        part.save_pretrained(folder)
    return {"reward_funcs": str(folder)}


def test_a_reward_model_gives_the_weights_that_it_gives_from_pixels(prompts, tmp_path):
    chats, moves = prompts("qwen2_5_vl"), []
    own = reward_model(chats, tmp_path, "gemma3")
    for make in (from_cache, from_pixels):
        moves.append(trained(make(chats, own, max_steps=2)))
    assert_same_moves(*moves)


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("qwen3", "loses the prompt"),
        ("llama3", "loses the prompt"),
        ("idefics3", "loses the completion"),
        ("qwen2_5", "fails .can only concatenate"),
    ],
)
def test_a_reward_model_that_would_not_see_the_text_is_refused(prompts, tmp_path, template, fault):
    chats = prompts("qwen2_5_vl")
    with pytest.raises(SettingsError, match=f"reward model {tmp_path.name} {fault}"):
        from_cache(chats, reward_model(chats, tmp_path, template))


def test_a_reward_model_for_strings_serves_a_cache_of_text(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("smolvlm")).write("rows.jsonl", [{"prompt": "Hi."}])
    chats.build(precision="float32", layout="prompt_only")
    own = reward_model(chats, tmp_path / "judge", "qwen3")
    assert trained(from_cache(chats, own, max_steps=1, num_generations=4))


def test_a_release_with_weights_is_refused(tiny, tmp_path):
    chats = Chats(tmp_path, tiny("smolvlm")).write("rows.jsonl", [{"prompt": "Hi.", "solution": 1}])
    chats.build(datasets={"default": {"weight": 2}})
    with pytest.raises(SettingsError, match="build it without weights"):
        from_cache(chats)


def test_samples_with_replies_are_refused(built_rows):
    chats = built_rows("qwen2_5_vl")
    with pytest.raises(SettingsError, match=r'8 of 8 samples have one.* layout="prompt_only"'):
        from_cache(chats)


@slow
def test_a_subclass_gets_rows_as_from_trl_and_text_alone_stays_strings(tiny, tmp_path):
    seen = []

    class Own(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            seen.extend(inputs)
            return super()._generate_and_score_completions(inputs)

    chats = write_prompts(tmp_path, tiny("smolvlm"))
    chats.write("rows.jsonl", [{"prompt": "Hi.", "solution": 1}, {"prompt": "Ho.", "solution": 2}])
    chats.build(precision="float32")
    own = {"reward_funcs": lambda solution, **_: solution}
    from_cache(chats, own, Own, max_steps=1, shuffle_dataset=False).train()
    assert seen[0] == {
        "sample_id": open_cache(chats.store, "all")[0]["sample_id"],
        "solution": 1,
        "prompt": [{"role": "user", "content": "Hi."}],
    }


@slow
def test_two_ranks_make_the_stock_trainers_completions_also_when_sharded(prompts):
    chats = prompts("qwen2_5_vl")
    on_two_ranks("mm_assets_tests.kit.grpo", chats.folder, chats.model)


@slow
def test_a_subclass_may_reorder_rows_and_not_reword_them(prompts):
    def changing(change):
        class Own(GRPOTrainer):
            def _generate_and_score_completions(self, inputs):
                return super()._generate_and_score_completions(change(inputs))

        return Own

    def reworded(rows):
        rows[0]["prompt"][0]["content"][-1]["text"] += " Think first."
        return rows

    chats, backwards = prompts("smolvlm"), changing(lambda rows: rows[::-1])
    assert_same_run(*(make(chats, kind=backwards) for make in (from_cache, from_pixels)))
    for change in (reworded, lambda rows: [row | {"prompt": "Hi."} for row in rows]):
        with pytest.raises(SettingsError, match="replaces a row's prompt"):
            from_cache(chats, kind=changing(change)).train()


@slow
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "smolvlm"])
def test_prompts_with_clips_get_the_completions_and_the_step_of_frames(tiny, tmp_path, model_type):
    """TRL takes no clips, so transformers gets the frames, and the loss is worked out here."""
    rows = [row | {"messages": row["messages"][:-1]} for row in CLIP_ROWS[1:3] + CLIP_ROWS[4:]]
    chats, seen = with_clips(tmp_path, tiny(model_type), rows), []
    cache = chats.cache(precision="float32", video_max_frames=4, layout="prompt_only")

    def reward(completion_ids, sample_id, **_):
        seen.extend(zip(map(cache.by_id, sample_id), completion_ids, strict=True))
        return [1, 0] * len(rows)

    options = {"max_steps": 1, "learning_rate": 1.0, "per_device_train_batch_size": 2 * len(rows)}
    trainer = from_cache(chats, {"reward_funcs": reward}, top_k=2, scale_rewards="none", **options)
    moves = trained(trainer)

    model, processor = load(chats.model), AutoProcessor.from_pretrained(chats.model)
    for number, (item, ids) in enumerate(seen):
        row, ids = rows[item["source"]["row"]], torch.tensor([ids])
        inputs = stock_row(processor, chats, row, frames_of(item), prompt=True)
        for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
            more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(name, 0 * ids)
            inputs[name] = torch.cat([inputs[name], more], dim=1)
        logprobs = model(**inputs).logits[0, -ids.shape[1] - 1 : -1].log_softmax(-1)
        never = torch.tensor(trainer.generation_config.suppress_tokens)
        assert (logprobs.index_fill(1, never, -torch.inf).topk(2).indices == ids.T).any(1).all()
        advantage = 0.5 - number % 2
        (advantage * logprobs.gather(1, ids.T).sum() / sum(len(c) for _, c in seen)).backward()
    weights = ((n, w) for n, w in model.named_parameters() if w.grad is not None)
    expected = {n: w.grad for n, w in weights if not re.search(r"\.vis|connector", n)}
    assert_same_moves(
        {n: moves[n] for n in moves.keys() & dict(model.named_parameters())}, expected
    )
