"""LLaMA-Factory takes callbacks only from Python, so this stands in for `llamafactory-cli train`:

    python -m loraga.integrations.llamafactory config.yaml [KEY=VALUE ...]

The file is LLaMA-Factory's own, with the callback's options under `loraga:`.
"""

import sys
from typing import Any

from llamafactory.train.tuner import run_exp
from omegaconf import OmegaConf

from loraga.integrations.callback import LoraGACallback


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        raise SystemExit(__doc__)
    merged = OmegaConf.merge(OmegaConf.load(words[0]), OmegaConf.from_cli(words[1:]))
    arguments: Any = OmegaConf.to_container(merged)
    options: dict[str, Any] = {"recipe": "whitened", "iters": 8} | (arguments.pop("loraga", None) or {})
    run_exp(arguments, callbacks=[LoraGACallback(**options)])


if __name__ == "__main__":
    main(sys.argv[1:])
