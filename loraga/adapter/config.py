"""The config that sits on an initialised model: rank 2r, and saved with `loraga.json` beside it."""

import copy
from pathlib import Path
from typing import Any

from peft import LoraConfig

from loraga.checkpoint.record import RECORD_FILE, Record, resized


class WidenedConfig(LoraConfig):
    # Not dataclass fields: stock PEFT warns of unknown keys in adapter_config.json, and a config that
    # PEFT derives from this one with `dataclasses.replace` describes some other adapter.
    record: Record | None = None
    origin: str | None = None  # the adapter that it was made for

    @classmethod
    def of(cls, config: LoraConfig) -> Any:
        widened = resized_copy(config, 2)
        widened.__class__ = cls
        return widened

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        if self.record is None:
            (Path(save_directory) / RECORD_FILE).unlink(missing_ok=True)
        else:
            self.record.write(Path(save_directory))


def resized_copy(config: LoraConfig, factor: float) -> LoraConfig:
    config = copy.deepcopy(config)
    vars(config).update(resized(vars(config), factor))
    return config
