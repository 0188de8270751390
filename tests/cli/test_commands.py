import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from loraga.cli.main import main
from tests import oracle, tiny


@pytest.mark.parametrize(
    "words", [["--help"], ["init", "--help"], ["inspect", "run"], ["merge", "base", "run", "out"]]
)
def test_commands_that_need_no_torch(words, tmp_path):
    base = tiny.llama(tie_word_embeddings=True)
    base.save_pretrained(tmp_path / "base")
    tiny.initialised(base, config=tiny.lora(modules_to_save=["lm_head"])).save_pretrained(tmp_path / "run")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "loraga", *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "loraga.cli.main" in imported and "torch" not in imported


def test_inspect_export_and_merge(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", "run"]) == main(["export", "run", "served", "--rank", "8"]) == 0
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("LoRA-GA, format 2, r=4", "loraga.resume(base_model, 'run')", "rank 8")
    )
    assert main(["merge", "base", "served", "merged"]) == 0
    oracle.assert_close(tiny.logits(AutoModelForCausalLM.from_pretrained("merged")), tiny.logits(run))
    capsys.readouterr()
    assert main(["merge", "base", "run", "merged"]) == 1
    assert capsys.readouterr().err.startswith("loraga: error: merged already holds something")


def test_the_demo(model_folder, tmp_path, capsys):
    for _ in range(2):  # it may be run again
        assert main(["demo", "--model", str(model_folder), "--steps", "4", "--out", str(tmp_path)]) == 0
    losses = [line.split()[-3::2] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert len({first for first, _ in losses}) == 1 and all(
        float(last) < float(first) for first, last in losses
    )
    assert (tmp_path / "loss.png").stat().st_size and (tmp_path / "adapter/loraga.json").exists()
