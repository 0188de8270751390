"""Whole runs on a real GPU: training, saving, resuming and merging."""

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import BitsAndBytesConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

import loraga
from tests import oracle, tiny
from tests.quantised import dequantised
from tests.trainers import QUIET, ROWS, trainer_for

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:MatMul8bitLt")]
RECIPES = ["lora-ga", "whitened"]
QUANTISED = {
    "nf4 bf16": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"},
    "nf4 fp16": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float16"},
    "int8": {"load_in_8bit": True},
}


def on_gpu(data):
    return [{key: value.cuda() for key, value in batch.items()} for batch in data]


def logits(model):
    return tiny.logits(model, on_gpu(tiny.batches(1, seed=99))[0]).float().cpu()


def quantised(folder, kind):
    config = BitsAndBytesConfig(**QUANTISED[kind])
    # Where the `kernels` package is installed, a load onto a GPU would otherwise need the Hub.
    return LlamaForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cuda", use_kernels=False
    )


def trained(model, data):
    return tiny.train_with(model, on_gpu(data), *loraga.create_optimizer(model, len(data), lr=1e-3))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("is_default_device", [False, True])
def test_a_run_on_the_gpu_opens_on_the_host(recipe, is_default_device, batches, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    base, again = tiny.llama().cuda(), tiny.llama().cuda()
    with torch.device("cuda" if is_default_device else "cpu"):
        model = trained(tiny.initialised(base, batches, recipe=recipe), batches)
        model.save_pretrained(tmp_path / "run")
        resumed = loraga.resume(again, tmp_path / "run")
        loraga.merge(tmp_path / "base", tmp_path / "run", tmp_path / "merged")
    expected = logits(model)
    assert (expected - tiny.logits(tiny.llama())).abs().max() > 0.01
    oracle.assert_same_tensors(resumed, model)
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "run")), expected)
    oracle.assert_close(tiny.logits(LlamaForCausalLM.from_pretrained(tmp_path / "merged")), expected)


def test_the_whitened_steps_are_the_host_s(batches, tmp_path):
    tiny.initialised(recipe="whitened").save_pretrained(tmp_path)
    host = loraga.resume(tiny.llama(), tmp_path)
    tiny.train_with(host, batches, *loraga.create_optimizer(host, len(batches), lr=1e-3))
    ours = trained(loraga.resume(tiny.llama().cuda(), tmp_path), batches)
    oracle.assert_close(logits(ours), tiny.logits(host), 1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_saving_adds_no_device_memory(recipe, tmp_path):
    model = tiny.initialised(tiny.llama().cuda(), recipe=recipe)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.save_pretrained(tmp_path)
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize("kind", QUANTISED)
def test_bitsandbytes(kind, batches, tmp_path):
    tiny.llama().save_pretrained(base := tmp_path / "base")
    model = tiny.initialised(quantised(base, kind))
    assert torch.equal(logits(model), logits(quantised(base, kind)))
    assert oracle.worst_capture(model, dequantised(quantised(base, kind)).cpu(), batches) >= 0.99
    trained(model, batches).save_pretrained(tmp_path / "run")
    assert torch.equal(logits(loraga.resume(quantised(base, kind), tmp_path / "run")), logits(model))
    merged = LlamaForCausalLM.from_pretrained(loraga.merge(base, tmp_path / "run", tmp_path / "merged"))
    oracle.assert_close(tiny.logits(merged), tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "run")))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "changes",
    [{"bf16": True}, {"fp16": True}, {"bf16": True, "gradient_checkpointing": True}],
    ids=["bf16", "fp16", "checkpointing"],
)
def test_trainer_learns_and_resumes_exactly(recipe, changes, tmp_path):
    def run(folder, checkpoint=None):
        model = get_peft_model(tiny.llama(), tiny.lora())
        callback = loraga.LoraGACallback(4, recipe=recipe, lr=3e-3)
        trainer = trainer_for(model, folder, [callback], use_cpu=False, max_steps=8, **changes)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert next(model.parameters()).device.type == "cuda"
        return trainer

    whole = run(tmp_path)
    oracle.assert_same_tensors(run(tmp_path / "again", str(tmp_path / "checkpoint-4")).model, whole.model)
    assert whole.evaluate()["eval_loss"] < trainer_for(tiny.llama(), tmp_path).evaluate()["eval_loss"] - 0.05


@pytest.mark.parametrize("recipe", RECIPES)
def test_qlora_in_trl(recipe, model_folder, tmp_path):
    settings = QUIET | {"use_cpu": False, "bf16": True, "max_steps": 8, "per_device_train_batch_size": 2}
    trainer = SFTTrainer(
        quantised(model_folder, "nf4 bf16"),
        SFTConfig(tmp_path, **settings),
        train_dataset=Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in ROWS]),
        processing_class=tiny.tokenizer(),
        peft_config=tiny.lora(task_type="CAUSAL_LM"),
        callbacks=[loraga.LoraGACallback(4, recipe=recipe, lr=3e-3)],
    )
    trainer.train()
    trainer.save_model(tmp_path / "run")
    served = oracle.stock_load(quantised(model_folder, "nf4 bf16"), tmp_path / "run")
    (batch,) = on_gpu(tiny.batches(1))
    with torch.no_grad():
        live, loaded, start = (
            float(model(**batch).loss)
            for model in (trainer.model.eval(), served, quantised(model_folder, "nf4 bf16"))
        )
    assert loaded == pytest.approx(live, abs=0.01) and loaded < start - 0.05
