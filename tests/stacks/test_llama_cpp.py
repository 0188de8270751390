"""llama.cpp must serve a plain save, and a merged model, as the trained model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from loraga.cli.main import main
from tests import oracle, tiny

pytestmark = pytest.mark.stacks
ROOT = Path(__file__).parents[2]
LLAMA_CPP = ROOT / ".stacks/llama.cpp"
CONTEXT = 64


def run(*words):
    environment = os.environ | {"PYTHONPATH": str(LLAMA_CPP / "source/gguf-py")}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def convert(script, folder, *options):
    out = f"{folder}.gguf"
    run(sys.executable, LLAMA_CPP / "source" / script, folder, "--outtype", "f32", "--outfile", out, *options)
    return out


def served_perplexity(*options):
    output = run(
        LLAMA_CPP / "bin/llama-perplexity", "-f", "text.txt", "-c", CONTEXT, "--chunks", 2, "-t", 1, *options
    )
    return float(re.findall(r"PPL = ([\d.]+)", output)[0])


def perplexity(model, tokenizer):
    """As llama.cpp defines it: on the second half of each chunk."""
    ids = torch.tensor(tokenizer(Path("text.txt").read_text()).input_ids[: 2 * CONTEXT]).view(2, CONTEXT)
    logits = tiny.logits(model, {"input_ids": ids})[:, CONTEXT // 2 : -1]
    return float(torch.nn.functional.cross_entropy(logits.mT, ids[:, CONTEXT // 2 + 1 :]).exp())


def test_its_perplexity_is_the_trained_model_s(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The converter takes only tokenizers that it knows.
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    for part in (tiny.llama(vocab_size=len(tokenizer), initializer_range=0.1), tokenizer):
        part.save_pretrained("base")
    rows = [f"The ferry left at {hour} and came back before the tide turned." for hour in range(64)]
    Path("rows.txt").write_text("\n".join(rows))
    Path("text.txt").write_text(" ".join(rows))
    base = convert("convert_hf_to_gguf.py", "base")
    for recipe, rate in (("whitened", "1e-2"), ("lora-ga", "2e-3")):
        assert (
            main(
                [
                    "train",
                    "--model",
                    "base",
                    "--data",
                    "rows.txt",
                    "--output",
                    recipe,
                    "--merge",
                    f"init.recipe={recipe}",
                    "train.learning_rate=" + rate,
                ]
            )
            == 0
        )
        trained = perplexity(
            oracle.stock_load(hf.AutoModelForCausalLM.from_pretrained("base"), recipe), tokenizer
        )
        adapter = convert("convert_lora_to_gguf.py", recipe, "--base", "base")
        assert served_perplexity("-m", base, "--lora", adapter) == pytest.approx(trained, rel=0.01)
        assert served_perplexity("-m", base) > 1.5 * trained
    merged = convert("convert_hf_to_gguf.py", f"{recipe}/merged")
    assert served_perplexity("-m", merged) == pytest.approx(trained, rel=0.01)
