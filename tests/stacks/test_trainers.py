"""Each trainer's own command line, with the config that we ship: train, resume and reload."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import loraga
from tests import oracle, tiny

pytestmark = pytest.mark.stacks
ROOT = Path(__file__).parents[2]
STEPS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "bf16": False, "fp16": False, "seed": 1}
# The module to run, its words before the file, and the changes that make the run tiny.
STACKS = {
    "axolotl": (
        ["axolotl.cli.main", "train", "--launcher", "python"],
        lambda base, out: {
            "base_model": base,
            "special_tokens": None,
            "dataset_prepared_path": f"{out}-data",
            "dataset_num_proc": 1,
            "attn_implementation": "sdpa",
        },
    ),
    "swift": (
        ["swift.cli.main", "sft"],
        lambda base, out: (
            {"model": base, "add_version": False, "torch_dtype": "float32", "report_to": "none"}
            | {
                "dataloader_num_workers": 0,
                "check_model": False,
                "use_cpu": True,
                "lora_dropout": 0,
                "max_length": 512,
            }
        ),
    ),
    "llamafactory": (
        ["loraga.integrations.llamafactory"],
        lambda base, out: {"model_name_or_path": base, "report_to": "none", "use_cpu": True},
    ),
}


def run(name, recipe, base, out, **more):
    words, changes = STACKS[name]
    config = yaml.safe_load((ROOT / f"configs/stacks/{name}.yaml").read_text())
    config |= STEPS | changes(str(base), out) | {"output_dir": str(out)} | more
    options = {"recipe": recipe, "lr": "auto"}
    if "loraga" in config:
        config["loraga"] |= options
    out.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".stacks" / name), "LORAGA": json.dumps(options)}
    environment |= {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "DISABLE_VERSION_CHECK": "0"}
    command = [sys.executable, "-m", *words, str(out.with_suffix(".yaml"))]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-2500:]
    return out / "checkpoint-4"


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
@pytest.mark.parametrize("name", STACKS)
def test_a_trainer_s_own_command_line(name, recipe, model_folder, tmp_path):
    whole = run(name, recipe, model_folder, tmp_path / "whole")
    halfway = str(whole.with_name("checkpoint-2"))
    again = run(name, recipe, model_folder, tmp_path / "again", resume_from_checkpoint=halfway)

    history = json.loads((whole / "trainer_state.json").read_text())["log_history"]
    losses = [log["loss"] for log in history if "loss" in log]
    assert len(losses) == 4
    optimizer = torch.load(again / "optimizer.pt", weights_only=True)
    assert ("basis" in optimizer["state"][0]) == (recipe == "whitened")
    assert {min(state["exp_avg"].shape) for state in optimizer["state"].values()} == {8}
    assert (
        optimizer["param_groups"][0]["betas"] == (0.6, 0.95)
        and optimizer["param_groups"][0]["initial_lr"] != 1e-4
    )

    resumed = loraga.resume(tiny.llama(vocab_size=260), again)
    assert (tiny.logits(resumed) - tiny.logits(tiny.llama(vocab_size=260))).abs().max() > 3e-3
    assert {layer.init for layer in loraga.report(resumed).layers} == {recipe}
    oracle.assert_close(
        tiny.logits(oracle.stock_load(tiny.llama(vocab_size=260), whole)), tiny.logits(resumed.eval()), 1e-4
    )
