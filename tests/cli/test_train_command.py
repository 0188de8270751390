"""`loraga train`, from a data file to a folder that can be served."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf
from peft import AutoPeftModelForCausalLM

import loraga
from loraga.cli.main import main
from tests import oracle, tiny

ROWS = [{"instruction": f"Add one to {n}.", "input": None, "output": f"It is {n + 1}."} for n in range(70)]


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    quiet = (
        "init.progress=false"  # a bar shows after two seconds, so stderr would depend on the machine's load
    )
    return lambda *words: main(["train", "--model", str(model_folder), "--data", "rows.jsonl", quiet, *words])


def tensors(folder):
    return oracle.load_file(Path(folder) / "adapter_model.safetensors")


def test_flags_alone_give_a_folder_that_is_ready_to_serve(train, capsys):
    assert train("--merge") == 0
    printed = capsys.readouterr()
    losses = [float(line.split()[-1]) for line in printed.out.splitlines() if "held-out loss" in line]
    assert losses[-1] < losses[0] - 0.01 and "66 rows, with 4 held out" in printed.out and not printed.err
    out = Path("out/adapter")
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG") and not (out / "training_args.bin").exists()
    assert f"{losses[-1]:.4f} at the end" in (out / "README.md").read_text()
    assert "whitened" in loraga.inspect(out)
    served, merged = (
        AutoPeftModelForCausalLM.from_pretrained(out),
        hf.AutoModelForCausalLM.from_pretrained(out / "merged"),
    )
    oracle.assert_close(tiny.logits(served), tiny.logits(merged))
    for folder in (out, out / "merged"):
        assert hf.AutoTokenizer.from_pretrained(folder).chat_template == tiny.tokenizer().chat_template

    assert main(["train", str(out / "train.yaml"), "output=again", "merge=false"]) == 0
    oracle.assert_same_tensors(tensors("again"), tensors(out))


def test_the_example_config(train, model_folder):
    config = Path(__file__).parents[2] / "configs/train.yaml"
    assert main(["train", str(config), f"model={model_folder}", "train.max_steps=2"]) == 0
    assert Path("out/notes/merged/config.json").exists()


def test_pairs_get_the_chat_template_unless_the_config_says_otherwise(train, capsys):
    assert train("--check") == train("--check", "data.chat_template=false") == 0
    inputs = [line for line in capsys.readouterr().out.splitlines() if line.startswith("First input")]
    assert "'user: Add one to 0.</s>assistant: It is 1.</s>'" in inputs[0]
    assert "'Add one to 0.\\nIt is 1.</s>'" in inputs[1] and not Path("out").exists()


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_the_same_command_after_a_kill_gives_the_same_result(recipe, train, monkeypatch, capsys):
    words = [f"init.recipe={recipe}", "lora.lora_dropout=0.1"]
    assert train(*words, "--output", "whole") == 0
    save_state = hf.TrainerState.save_to_json

    def die_in_the_fifth_save(state, path):
        if state.global_step == 5:
            raise KeyboardInterrupt
        save_state(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(hf.TrainerState, "save_to_json", die_in_the_fifth_save)
        assert train(*words) == 130
    assert not Path("out/adapter/adapter_config.json").exists()
    assert train(*words, "lora.r=2") == 1 and "a run with other lora" in capsys.readouterr().err
    assert train(*words) == 0 and "Carrying on from step 4" in capsys.readouterr().out
    oracle.assert_same_tensors(tensors("out/adapter"), tensors("whole"))

    assert train(*words) == 0 and "step" not in capsys.readouterr().out
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[1:])))
    assert train(*words) == 1 and "a run with other data" in capsys.readouterr().err


def test_a_checkpoint_that_was_cut_short_before_its_record_is_passed_over(train, capsys):
    assert train("train.max_steps=3") == 0
    for name in ("adapter_config.json", "checkpoints/checkpoint-3/loraga.json"):
        Path("out/adapter", name).unlink()
    assert train("train.max_steps=3") == 0 and "Carrying on from step 2" in capsys.readouterr().out


def test_the_user_s_rate_wins_even_if_it_is_trainer_s_default(train, capsys):
    assert train("train.learning_rate=5e-5", "train.max_steps=2", "held_out=0") == 0
    assert "2 steps at rate 5e-05" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["train.max_step=2"], "did you mean 'max_steps'?"),
        (["train.max_steps=two"], "train.max_steps must be a whole number"),
        (["train.lr_scheduler_type=wavy"], "wavy"),
        (["train.lr_scheduler_type=cosine_with_min_lr"], "min_lr"),
        (["train.resume_from_checkpoint=elsewhere"], "the same command carries on"),
        (["train.gradient_accumulation_steps=0"], "gradient_accumulation_steps must be above 0"),
        (["train.num_train_epochs=0"], "num_train_epochs must be above 0"),
        (["held_out=0", "train.eval_strategy=epoch"], "Raise held_out"),
        (["train.metric_for_best_model=accuracy"], "must be loss"),
        (["train.dataloader_drop_last=true", "batch_size=100"], "no batch of the 66 rows"),
        (["train.num_train_epochs=.inf"], "and finite"),
        (["train.save_total_limit=None"], "save_total_limit must be a whole number"),
        (["train.max_steps=2.5"], "max_steps must be a whole number"),
        (["train.neftune_noise_alpha=five"], "neftune_noise_alpha must be a number"),
        (["train.dataloader_num_workers=-1"], "0 or more"),
        (["lora.bias=no"], "lora.bias must be"),
        (["lora.task_type=SEQ_CLS"], "names a head"),
        (["held_out=1"], "held_out is 1"),
        (["lora.target_modules=[nothing]"], "PEFT cannot add"),
        (["--output", "."], "already holds something"),
    ],
)
def test_a_bad_setting_gets_one_line_and_no_folder(words, expected, train, capsys):
    assert train(*words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line and not Path("out").exists()


def test_a_misspelt_module_is_named(train, capsys):
    assert train("lora.target_modules=[q_proj, vproj]", "train.max_steps=1.0") == 0
    assert "did you mean 'v_proj'" in capsys.readouterr().err


def test_a_run_that_cannot_start_leaves_its_folder_to_the_corrected_command(train, capsys):
    assert train("train.report_to=dvclive") == 1  # which is not installed
    (line,) = capsys.readouterr().err.splitlines()
    assert "dvclive" in line
    assert train("train.load_best_model_at_end=true") == 0


def test_a_truncated_model_and_too_few_positions_get_one_line(train, capsys):
    config = hf.GPT2Config(vocab_size=260, n_embd=48, n_layer=1, n_head=4, n_positions=16)
    for part in (hf.GPT2LMHeadModel(config), tiny.tokenizer()):
        part.save_pretrained("short")
    assert train("model=short") == 1 and "Set max_length to 16" in capsys.readouterr().err
    os.truncate("short/model.safetensors", 5000)
    assert train("model=short") == 1 and "Cannot load the model 'short'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "room", [1000, 30_000, 150_000], ids=["for the rows", "the adapter", "the optimizer"]
)
def test_a_full_disk_gets_one_line_and_the_run_carries_on_later(room, train, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        assert train("train.max_steps=2") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Could not write" in line and train("train.max_steps=2") == 0


@pytest.mark.slow
def test_under_torchrun(train, model_folder):
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m loraga train"
    command = [
        sys.executable,
        *launch.split(),
        "--model",
        model_folder,
        "--data",
        "rows.jsonl",
        "batch_size=4",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, check=True, env=environment, stdout=subprocess.PIPE, text=True)
    assert done.stdout.count("Training for 9 steps") == 1
    assert loraga.report(loraga.resume(tiny.llama(vocab_size=260), "out/adapter")).batches_used == 16
