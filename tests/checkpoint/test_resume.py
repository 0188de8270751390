import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

import loraga
from tests import oracle, tiny

FIXTURES = Path(__file__).parent / "fixtures"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_save_is_the_difference_form_and_changes_nothing(batches, tmp_path):
    model = tiny.initialised()
    start = oracle.factors(model)
    tiny.train(model, batches)
    with oracle.unchanged(model):
        model.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert len(saved) == 2 * len(start)
    for name, (a0, b0) in start.items():
        key = f"base_model.model.{name}"
        a, b = (model.get_parameter(f"{key}.lora_{side}.default.weight") for side in "AB")
        assert torch.equal(saved[f"{key}.lora_A.weight"], torch.cat([a - a0.float(), a0.float()]))
        assert torch.equal(saved[f"{key}.lora_B.weight"], torch.cat([b, b - b0.float()], 1))
    config, record = (json.loads((tmp_path / f).read_text()) for f in ("adapter_config.json", "loraga.json"))
    assert (config["r"], config["lora_alpha"], config["use_rslora"]) == (8, 8 * 8 / 4**0.5, False)
    assert (record["format_version"], record["trained"]["r"], record["trained"]["lora_alpha"]) == (2, 4, 8)


def test_stock_peft_loads_it_in_a_process_without_loraga(run, tmp_path):
    program = """
import sys, torch, warnings
from peft import PeftModel
from transformers import AutoModelForCausalLM
warnings.simplefilter("error", UserWarning)
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run")
torch.save(model(torch.arange(9)[None]).logits, "logits.pt")
assert "loraga" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    oracle.assert_close(torch.load(tmp_path / "logits.pt"), run(torch.arange(9)[None]).logits)


@pytest.mark.parametrize("second", ["adapter", "weights"])
@pytest.mark.parametrize("first", ["adapter", "weights"])
def test_a_resumed_run_equals_an_uninterrupted_one(first, second, batches, tmp_path):
    tiny.train(tiny.initialised(offset=first), batches[:2]).save_pretrained(tmp_path)
    torch.manual_seed(123)
    resumed = tiny.train(loraga.resume(tiny.llama(), tmp_path, offset=second), batches[2:])
    whole = tiny.train(tiny.initialised(offset=first), batches)
    oracle.assert_same_tensors(resumed, whole, 0 if first == second == "adapter" else 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_same_model_in_another_dtype_is_the_same_model(dtype, run, tmp_path):
    resumed = oracle.saved_tensors(loraga.resume(tiny.llama().to(dtype), tmp_path / "run"))
    oracle.assert_same_tensors({key: tensor.float() for key, tensor in resumed.items()}, run)


def test_without_loraga_json_it_resumes_and_says_what_it_cannot_check(run, tmp_path):
    (tmp_path / "run/loraga.json").unlink()
    with pytest.warns(loraga.LoraGAWarning, match="cannot be checked"):
        resumed = loraga.resume(tiny.llama(), tmp_path / "run")
    assert torch.equal(tiny.logits(resumed), tiny.logits(run))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def plain_lora(folder):
    shutil.rmtree(folder)
    tiny.train(get_peft_model(tiny.llama(), tiny.lora(r=8)), tiny.batches()).save_pretrained(folder)


DAMAGE = {
    "not a LoRA-GA run": plain_lora,
    "truncated": lambda folder: truncate(folder / "adapter_model.safetensors"),
    "Cannot read": lambda folder: truncate(folder / "loraga.json"),
    "format version 3": lambda folder: edit_json(folder / "loraga.json", format_version=3),
    "damaged": lambda folder: edit_json(folder / "loraga.json", fingerprint=3),
    "another rank or alpha": lambda folder: edit_json(folder / "adapter_config.json", lora_alpha=99),
    "pickled": lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"),
    "no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "neither a folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused(message, run, tmp_path):
    DAMAGE[message](tmp_path / "run")
    base = tiny.llama()
    with oracle.unchanged(base), pytest.raises(loraga.LoraGAError, match=message):
        loraga.resume(base, tmp_path / "run")


def fine_tuned():
    return tiny.train(tiny.llama(), tiny.batches(), rate=0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny.llama(seed=1), "made for another base model"),
        (fine_tuned, "made for another base model"),
        (lambda: tiny.llama(intermediate_size=80), "does not fit model.layers.0.mlp.gate_proj"),
        (lambda: tiny.llama(num_hidden_layers=1), r"does not fit this model: \S+layers.1.*no place"),
        (lambda: tiny.llama(num_hidden_layers=3), "made for another base model"),
        (tiny.gpt2, "PEFT cannot add this adapter"),
        (lambda: get_peft_model(tiny.llama(), tiny.lora(r=2)), "another rank or alpha"),
        (lambda: get_peft_model(tiny.llama(), tiny.lora(lora_alpha=3)), "another rank or alpha"),
        (tiny.initialised, "already initialised"),
    ],
)
def test_another_model_is_refused(make, message, run, tmp_path):
    model = make()
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError, match=message):
        loraga.resume(model, tmp_path / "run")


def test_a_base_that_lacks_a_small_merged_adapter_is_told_from_a_cast_one(tmp_path, recwarn):
    merged = tiny.llama()
    weight = merged.model.layers[0].self_attn.q_proj.weight.data
    weight += 0.004 * weight.std() * torch.randn_like(weight)
    tiny.initialised(copy.deepcopy(merged)).save_pretrained(tmp_path)
    loraga.resume(merged.half().bfloat16(), tmp_path)
    assert not any("differ a little" in str(each.message) for each in recwarn)
    with pytest.warns(loraga.LoraGAWarning, match="differ a little in model.layers.0.self_attn.q_proj,"):
        loraga.resume(tiny.llama(), tmp_path)


def test_a_trainer_folder_gives_its_newest_complete_checkpoint(batches, tmp_path):
    model, states = tiny.initialised(), {}
    for step in (9, 10, 11, 12):
        tiny.train(model, batches[:1]).save_pretrained(tmp_path / f"checkpoint-{step}")
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text("{}")
        states[step] = oracle.saved_tensors(model)
    (tmp_path / "checkpoint-12/trainer_state.json").unlink()
    truncate(tmp_path / "checkpoint-11/adapter_model.safetensors")
    with pytest.warns(loraga.LoraGAWarning, match="incomplete"):
        oracle.assert_same_tensors(loraga.resume(tiny.llama(), tmp_path), states[10])


def test_a_folder_with_several_candidates_says_which_it_takes(batches, tmp_path):
    model, states = tiny.initialised(), {}
    for when, name in enumerate(["run", "run/checkpoint-6", "run/checkpoint-2"], start=1):
        tiny.train(model, batches[:1]).save_pretrained(tmp_path / name)
        (tmp_path / name / "trainer_state.json").write_text("{}")
        for path in (tmp_path / name).iterdir():
            os.utime(path, (when, when))
        states[name] = tiny.logits(model)
    with pytest.warns(loraga.LoraGAWarning) as caught:
        resumed = loraga.resume(tiny.llama(), tmp_path / "run")
        loraga.export(tmp_path / "run", tmp_path / "served")
    said = " ".join(str(warning.message) for warning in caught)
    assert "checkpoint-2 was written later" in said and f"Using {tmp_path / 'run'}." in said
    oracle.assert_close(tiny.logits(resumed), states["run/checkpoint-6"])
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "served")), states["run"])


def test_a_misspelt_adapter_name_is_refused(run, tmp_path):
    run.add_adapter("maths", tiny.lora())
    run.save_pretrained(tmp_path / "both")
    with pytest.raises(loraga.LoraGAError, match="did you mean 'maths'"):
        loraga.resume(tiny.llama(), tmp_path / "both", adapter_name="math")


def test_a_hub_id_is_read_through_the_hub_s_cache(run, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--adapter"
    shutil.copytree(tmp_path / "run", repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    oracle.assert_same_tensors(loraga.resume(tiny.llama(), "someone/adapter"), run)


@pytest.mark.parametrize("offset", ["adapter", "weights"])
def test_accelerate_s_save_state_and_load_state(offset, batches, tmp_path):
    def start(data):
        accelerator, model = Accelerator(cpu=True), tiny.initialised(data=data, offset=offset)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        return accelerator, *accelerator.prepare(model, optimizer)

    def steps(accelerator, model, optimizer):
        for batch in batches:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        return tiny.logits(model)

    first, second = start(batches), start(tiny.batches(seed=7))
    steps(*first)
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    assert torch.equal(steps(*first), steps(*second))


def fixture_base():
    """Weights from a formula, which no library's random generator can change."""
    base = nn.Sequential(nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 3))
    for parameter in base.parameters():
        parameter.data = torch.arange(parameter.numel()).square().sin().view(parameter.shape) / 3
    return base


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_every_released_format_still_opens(folder, tmp_path):
    """Never regenerate these: add a folder for each new format version."""
    expected = json.loads((folder / "expected.json").read_text())
    loraga.export(folder, tmp_path)
    model = loraga.resume(fixture_base(), folder)
    for each in (
        model,
        oracle.stock_load(fixture_base(), folder),
        oracle.stock_load(fixture_base(), tmp_path),
    ):
        oracle.assert_close(each(torch.tensor(expected["input"])), torch.tensor(expected["output"]))
    assert [layer.init for layer in loraga.report(model).layers] == expected.get(
        "inits", ["lora-ga", "plain"]
    )
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 2 * (12 + 10 + 10 + 3)
    assert loraga.create_optimizer(model, 32)[0].defaults["lr"] > 0
    assert f"format {folder.name.split('-')[1]}" in loraga.inspect(folder)
    (base := tmp_path / "base").mkdir()
    save_file(fixture_base().state_dict(), base / "model.safetensors")
    merged = fixture_base()
    merged.load_state_dict(load_file(loraga.merge(base, folder, tmp_path / "merged") / "model.safetensors"))
    oracle.assert_close(merged(torch.tensor(expected["input"])), torch.tensor(expected["output"]))


def test_a_format_1_checkpoint_loads_into_a_live_model_as_trainer_does_it():
    folder = FIXTURES / "format-1"
    model, expected = (
        loraga.resume(fixture_base(), folder),
        json.loads((folder / "expected.json").read_text()),
    )
    for parameter in model.parameters():
        parameter.data *= 1 + parameter.requires_grad
    model.load_adapter(folder, "default", is_trainable=True)
    oracle.assert_close(model(torch.tensor(expected["input"])), torch.tensor(expected["output"]))


def test_fields_from_a_later_release_are_tolerated(run, tmp_path):
    record = json.loads((tmp_path / "run/loraga.json").read_text())
    for part in (record, record["report"], record["report"]["layers"][0], record["report"]["memory"]["host"]):
        part["new"] = 1
    (tmp_path / "run/loraga.json").write_text(json.dumps(record))
    assert loraga.report(loraga.resume(tiny.llama(), tmp_path / "run")) == loraga.report(run)
