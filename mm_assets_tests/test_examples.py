import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from examples import finetune
from mm_assets import collate, model_inputs, open_cache
from mm_assets_tests.kit.checkpoints import write_idefics3
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.project import CHESS_0, Project

EXAMPLES = Path(finetune.__file__).parent
NOTEBOOK = EXAMPLES / "tune_and_score.ipynb"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def losses(project, capsys, **options):
    options = {"store": project.store, "model": project.model, "device": "cpu", **options}
    options["output"] = project.folder / "tuned"
    finetune.train(finetune.parse([f"--{name}={value}" for name, value in options.items()]))
    return [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]


def test_a_resumed_fine_tune_repeats_an_unbroken_one(project, capsys):
    project.model = write_idefics3(project.folder / "student")
    project.build(precision="float32", image_splitting=False)
    options = {"tokens": 400, "rate": 0.01}
    whole = losses(project, capsys, steps=7, checkpoint="whole.pt", **options)
    parts = [losses(project, capsys, steps=steps, **options) for steps in (1, 3, 7)]
    assert [loss for part in parts for loss in part] == pytest.approx(whole, abs=1e-3)
    assert whole[-1] < whole[0]
    splitting = [
        AutoProcessor.from_pretrained(folder).image_processor.do_image_splitting
        for folder in (project.model, project.folder / "tuned")
    ]
    assert splitting == [True, False]


def test_a_fine_tune_says_what_does_not_fit_and_stops_if_nothing_does(project, capsys):
    project.model = write_idefics3(project.folder / "student")
    project.write(CHESS_0, [make_row(n, pictures=2 + n) for n in range(4)])
    project.build(precision="float32", image_splitting=False)
    lengths = open_cache(project.store, "train").lengths
    with pytest.raises(SystemExit, match=f"None of the {len(lengths)} training samples fits"):
        losses(project, capsys, tokens=lengths.min() - 1)
    places = [f"--store={project.store}", f"--model={project.model}", "--device=cpu"]
    finetune.train(finetune.parse([*places, "--steps=1", f"--tokens={lengths.min()}"]))
    longer = (lengths > lengths.min()).sum()
    assert f"Leaving out {longer} of {len(lengths)} samples" in capsys.readouterr().out


@pytest.mark.slow
def test_a_public_file_teaches_smolvlm2_its_answers_through_lora(conformance, tmp_path):
    source = conformance.parent / "datasets/llamafactory/data/mllm_demo.json"
    command = [sys.executable, EXAMPLES / "finetune_lora.py", source, "--output", tmp_path]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    taught = [repr(row["messages"][1]["content"]) for row in json.loads(source.read_bytes())[:3]]
    assert re.findall(r"^after: +(.*)", printed, re.MULTILINE) == taught
    before = re.findall(r"^before: (.*)", printed, re.MULTILINE)
    assert len(before) == 3
    assert not set(before) & set(taught)


def test_the_notebook_is_kept_without_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_bytes())["cells"])


@pytest.mark.slow
def test_the_notebook_teaches_smolvlm2_names_that_it_gives_to_new_images(tmp_path, monkeypatch):
    """Every question is the same, so an answer that ignores the image scores a third."""
    import nbclient
    import nbformat

    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), cwd=tmp_path)
    nbformat.write(notebook, tmp_path / NOTEBOOK.name)  # To look at after a failure.
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    before, after = map(int, re.findall(r"Accuracy \w+ tuning: (\d+)%", printed))
    assert before == 0
    assert after >= 85, printed
    assert "A new blue sample: Ocean\n" in printed


@pytest.mark.slow
def test_three_clips_teach_smolvlm2_their_signs(conformance, tmp_path):
    """Their prompts are the same, times included, so only the frames tell them apart."""
    folder = conformance.parent / "videos/asl/asl_gestures"
    command = [sys.executable, EXAMPLES / "finetune_signs.py", folder, "--output", tmp_path]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    answers = dict(re.findall(r"^(\w+)\.mkv: (.*)", printed, re.MULTILINE))
    assert answers == {sign: sign for sign in ("again", "bird", "learn")}
    cache = open_cache(tmp_path / "store", "train")
    assert len({tuple(item["input_ids"][: item["prefix_length"]].tolist()) for item in cache}) == 1


@pytest.mark.slow
def test_real_smolvlm_on_real_rows_from_the_source_to_a_falling_loss(conformance, tmp_path, capsys):
    project = Project(tmp_path, SMOLVLM)
    project.source = next(conformance.glob("real/source/*Visual Search/train-00000-*"))
    project.build_by_command(precision="float32", teacher_model=SMOLVLM, image_splitting=False)
    cache = open_cache(project.store, "train")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)

    for item in (cache[0], cache[1]):
        turns = [
            {"role": role, "content": item["trajectory"][role]} for role in ("user", "assistant")
        ]
        live = processor(
            text=processor.apply_chat_template(turns),
            images=cache.images(item),
            return_tensors="pt",
        )
        batch, codes = collate([item], cache.pad_token_id)
        assert live["input_ids"].equal(batch["input_ids"])
        with torch.no_grad():
            from_pixels = model(**live, labels=batch["labels"])
            from_cache = model(**model_inputs(model, batch, codes))
        assert from_cache.loss.item() == pytest.approx(from_pixels.loss.item(), abs=1e-4)

        top, other = codes.teacher_logprobs.float(), codes.teacher_other_logprob.float()
        assert torch.allclose(top.exp().sum(1) + other.exp(), torch.ones(len(top)), atol=3e-3)
        logprobs = from_pixels.logits[:, :-1][batch["labels"][:, 1:] != -100].log_softmax(1)
        assert torch.allclose(logprobs.gather(1, codes.teacher_ids.long()), top, atol=0.02)

    # Two epochs, so that the first and the last steps see the same samples.
    options = {"tokens": int(cache.lengths.max()), "checkpoint": tmp_path / "run.pt"}
    epoch = len(finetune.TokenBudgetSampler(cache.lengths, options["tokens"]))
    first = losses(project, capsys, steps=epoch, **options)
    second = losses(project, capsys, steps=2 * epoch, **options)
    assert sum(second) < 0.8 * sum(first)
