"""`loraga train` on several processes."""

import json
import os
import subprocess
import sys

import pytest
import torch.distributed as dist
import transformers as hf
import yaml
from accelerate import PartialState
from accelerate.utils import DistributedType

import loraga
from loraga.cli.main import main
from loraga.jobs import arguments as job_arguments
from loraga.jobs import train
from tests import oracle, tiny
from tests.distributed.test_deepspeed import import_deepspeed, zero
from tests.ranks import run_ranks

ROWS = [{"prompt": f"Add one to {n}.", "completion": f"It is {n + 1}."} for n in range(40)]
FSDP = {"version": 2, "transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}
AUTO = {"gradient_clipping": "auto", "gradient_accumulation_steps": "auto"}


def command(config, engine):
    """accelerate starts an engine and finds the ranks only on an accelerator, so it is told of them."""
    if engine == "DEEPSPEED":
        import_deepspeed()
    trainers = []

    def arguments(*args, **kwargs):
        made, rank = hf.TrainingArguments(*args, **kwargs), dist.get_rank()
        os.environ[f"ACCELERATE_USE_{engine}"] = "true"
        state = vars(PartialState())
        state.update(backend="gloo", num_processes=2, process_index=rank, local_process_index=rank)
        if engine == "FSDP":
            state.update(distributed_type=DistributedType.MULTI_GPU)
        return made

    def trainer(*args, **kwargs):
        trainers.append(hf.Trainer(*args, **kwargs))
        return trainers[-1]

    typed_like = train.loading.typed_like
    train.loading.typed_like = lambda c, *more: typed_like(
        hf.TrainingArguments if c is arguments else c, *more
    )
    job_arguments.TrainingArguments, train.Trainer = arguments, trainer
    assert main(["train", str(config)]) == 0
    assert getattr(trainers[0], f"is_{engine.lower()}_enabled")
    trainers[0].model_wrapped.eval()
    return tiny.logits(trainers[0].model_wrapped)


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("FSDP", {"fsdp": True, "fsdp_config": FSDP}),
        ("FSDP", {"fsdp": True, "fsdp_config": FSDP | {"state_dict_type": "SHARDED_STATE_DICT"}}),
        pytest.param("DEEPSPEED", {"deepspeed": zero(3) | AUTO}, marks=pytest.mark.deepspeed),
    ],
)
def test_the_folder_holds_the_trained_model(engine, settings, model_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    out, config = tmp_path / "out", tmp_path / "train.yaml"
    job = {"model": str(model_folder), "data": {"path": str(tmp_path / "rows.jsonl")}, "output": str(out)}
    job |= {"batch_size": 2, "merge": True, "init": {"iters": 2}}
    config.write_text(yaml.safe_dump(job | {"train": settings | {"max_steps": 3, "use_cpu": False}}))
    live, _ = run_ranks(2, command, config, engine)

    assert (live - tiny.logits(tiny.llama(vocab_size=260))).abs().max() > 0.01
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(vocab_size=260), out)), live, 1e-4)
    oracle.assert_close(tiny.logits(hf.AutoModelForCausalLM.from_pretrained(out / "merged")), live, 1e-4)
    assert loraga.report(loraga.resume(tiny.llama(vocab_size=260), out)).batches_used == 4


def test_under_torchrun_layers_may_be_dropped_and_a_run_is_carried_on_only_by_as_many(tmp_path, capsys):
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 2, "decoder_layers": 2}
    config = hf.M2M100Config(vocab_size=260, d_model=32, encoder_layerdrop=0.5, **sizes)
    for part in (tiny.built(hf.M2M100ForConditionalGeneration, config), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    words = ["train", "batch_size=2", f"--model={tmp_path}/base", f"--data={tmp_path}/rows.jsonl"]
    words += [f"--output={tmp_path}/out"]
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m loraga"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, *launch.split(), *words], check=True, env=loopback)
    assert main(words) == 0  # a finished run needs no more steps

    (tmp_path / "out/adapter_config.json").unlink()  # as after a kill
    assert main(words) == 1
    refusal = capsys.readouterr().err
    assert "number of processes" in refusal and "torchrun --nproc-per-node 2 -m loraga train" in refusal
