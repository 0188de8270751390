"""What `make test-versions` also runs on older libraries: one pass through everything that touches them."""

import json

import pytest
import torch
import transformers as hf
from peft import get_peft_model

import loraga
from loraga.cli.main import main
from loraga.compat.torch_versions import uses_tf32
from tests import oracle, tiny
from tests.life import check_life
from tests.trainers import trainer_for

EVERY_START = pytest.mark.parametrize("options", [{}, {"offset": "weights"}, {"recipe": "whitened"}], ids=str)


@EVERY_START
def test_a_whole_run(options, batches, tmp_path):
    check_life(tiny.llama, tiny.lora(), batches, tmp_path, capture="recipe" not in options, **options)


def test_a_merge_that_needs_transformers_own_key_conversion(batches, tmp_path):
    data = [batch | {"labels": batch["labels"][:, 0] % 2} for batch in batches]
    config = tiny.lora(target_modules=["query", "value"], modules_to_save=["classifier"])
    check_life(tiny.bert, config, data, tmp_path, capture=False)


@EVERY_START
def test_the_callback_trains_and_resumes(options, tmp_path):
    models = [get_peft_model(tiny.llama(), tiny.lora()) for _ in range(2)]
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        trainer_for(model, tmp_path, [loraga.LoraGACallback(2, lr="auto", **options)]).train(checkpoint)
    oracle.assert_same_tensors(*models, 1e-5 * ("offset" in options))


def test_a_second_adapter_and_a_second_wrapping(run, tmp_path):
    trained = tiny.logits(run)
    run.add_adapter("twin", run.peft_config["default"])
    run.set_adapter("twin")
    oracle.assert_close(tiny.logits(run), tiny.logits(tiny.llama()))
    again = type(run).from_pretrained(run.get_base_model(), tmp_path / "run")
    again.set_adapter("default")
    oracle.assert_close(tiny.logits(again), trained)


def test_the_train_command(model_folder, tmp_path):
    rows = [{"prompt": f"{n} and 1?", "response": f"{n + 1}"} for n in range(40)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [
        "--model",
        model_folder,
        "--data",
        tmp_path / "rows.jsonl",
        "--output",
        tmp_path / "out",
        "--merge",
    ]
    assert main(["train", *map(str, words)]) == 0
    merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged")
    oracle.assert_close(
        tiny.logits(merged), tiny.logits(oracle.stock_load(tiny.llama(vocab_size=260), tmp_path / "out"))
    )


def test_tf32_is_read_from_torch_s_switch():
    gpu, host = torch.device("cuda"), torch.device("cpu")
    assert not uses_tf32(gpu)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert uses_tf32(gpu) and not uses_tf32(host)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
