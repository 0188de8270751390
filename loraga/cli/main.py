"""Parsing the command line. Each command imports what it needs, so `--help` answers without torch."""

import argparse
import io
import logging
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import loraga

CHECKPOINT_HELP = "a checkpoint folder, a Trainer output folder or a Hub id"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and (arguments.run not in (_init, _train) or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = getattr(arguments, "overrides", []) + rest  # argparse stops collecting at a flag
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # the terminal's encoding may lack some of the data's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # PEFT imports it wherever it is installed, and on some CPUs it then complains of a kernel for inference.
    logging.getLogger("bitsandbytes.backends").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|peft|transformers|accelerate|huggingface_hub)\b")
        warnings.filterwarnings("default", category=loraga.LoraGAWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            arguments.run(arguments)
        except loraga.LoraGAError as error:
            _say("error", error)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0


def _say(kind: str, message: object) -> None:
    print(f"loraga: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="loraga", description=loraga.__doc__)
    parser.add_argument("--version", action="version", version=f"loraga {version('loraga')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    train = command("train", _train, "train an adapter, from a config file or from flags")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="CONFIG | KEY=VALUE", help="such as lora.r=16"
    )
    train.add_argument("--model", help="a Hub id or a folder")
    train.add_argument(
        "--data", action="append", help="a file or a Hub data set; repeat it for several files"
    )
    train.add_argument("--output", help="a new folder, or that of a run to carry on; default: out/adapter")
    train.add_argument("--merge", action="store_const", const=True, help="also write the merged model")
    train.add_argument("--check", action="store_true", help="only check the config and the data")

    init = command("init", _init, "write an initial adapter, from a config file")
    init.add_argument("config", type=Path, help="a YAML file")
    init.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as init.iters=16")
    init.add_argument("--check", action="store_true", help="only check the config and the data")

    inspect = command("inspect", _inspect, "say what a checkpoint holds, and how to resume or serve it")
    inspect.add_argument("checkpoint", help=CHECKPOINT_HELP)

    export = command("export", _export, "write an adapter for serving")
    export.add_argument("checkpoint", help=CHECKPOINT_HELP)
    export.add_argument("out", help="a new folder")
    export.add_argument("--rank", type=int, help="compress to this rank by SVD")
    export.add_argument("--initial", help="for PiSSA, OLoRA or PEFT's LoRA-GA: the adapter before training")

    merge = command("merge", _merge, "write a full model with the adapter merged in")
    merge.add_argument("base", help="the folder or Hub id of the base model or pipeline")
    merge.add_argument("checkpoint", help=CHECKPOINT_HELP)
    merge.add_argument("out", help="a new folder")

    demo = command("demo", _demo, "train a small model briefly, with loraga and with plain LoRA")
    demo.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    demo.add_argument("--steps", type=int, default=8, help="default: %(default)s")
    demo.add_argument("--out", type=Path, default=Path("out/demo"), help="default: %(default)s")
    return parser


def _init(arguments: argparse.Namespace) -> None:
    from loraga.data.examples import some_examples
    from loraga.jobs.config import read_job
    from loraga.launcher import launched_processes

    job = read_job(arguments.config, arguments.overrides)
    count = job.settings.iters * job.batch_size * launched_processes()
    examples = some_examples(job.data, count, job.settings.seed)
    from loraga.jobs.initialise import initialise  # only now, so that a bad file is refused quickly

    initialise(job, examples, check_only=arguments.check)


def _train(arguments: argparse.Namespace) -> None:
    from loraga.data.examples import all_examples
    from loraga.jobs.config import TrainJob, read_job

    words = arguments.overrides
    config = Path(words.pop(0)) if words and ("=" not in words[0] or Path(words[0]).is_file()) else None
    flags = {
        "model": arguments.model,
        "data.path": arguments.data,
        "output": arguments.output,
        "merge": arguments.merge,
    }
    job = read_job(
        config, words, TrainJob, **{key: value for key, value in flags.items() if value is not None}
    )
    next(all_examples(job.data))
    from loraga.jobs.train import train  # only now, so that a bad file is refused quickly

    train(job, check_only=arguments.check)


def _inspect(arguments: argparse.Namespace) -> None:
    print(loraga.inspect(arguments.checkpoint))


def _export(arguments: argparse.Namespace) -> None:
    loraga.export(arguments.checkpoint, arguments.out, rank=arguments.rank, initial=arguments.initial)


def _merge(arguments: argparse.Namespace) -> None:
    print(f"Wrote {loraga.merge(arguments.base, arguments.checkpoint, arguments.out)}.")


def _demo(arguments: argparse.Namespace) -> None:
    from loraga.jobs.demo import demo

    demo(arguments.model, arguments.steps, arguments.out)
