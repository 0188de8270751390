"""The config that sits on an initialised model. It saves loraga's own files beside itself."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import LoraConfig
from torch import nn
from transformers import PretrainedConfig

from loraga.adapter.split.containers import splits_of
from loraga.adapter.whitening import Whitening
from loraga.checkpoint import modelconfig, overrides
from loraga.checkpoint.extras import read_extras, write_extras
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import CONFIG_FILE, WEIGHTS_FILE, check_same_size
from loraga.checkpoint.record import RECORD_FILE, Record, read_json
from loraga.checkpoint.sizes import Sizes
from loraga.checkpoint.tensorfile import read_entries
from loraga.compat import peft_private
from loraga.errors import LoraGAError, listed, warn
from loraga.model.heads import has_labels
from loraga.model.norms import UnsavedStatistics
from loraga.model.positions import PositionTables


class RecordedConfig(LoraConfig):
    # Not dataclass fields: stock PEFT warns of unknown keys in adapter_config.json, and a config that
    # PEFT derives from this one with `dataclasses.replace` describes some other adapter.
    record: Record | None = None
    whitening = Whitening()
    pending = False  # waiting for its init or its checkpoint. A split layer keeps track of that itself
    origin: str | None = None  # the adapter that it was made for
    # The base's own transformers configs, read at each save, since labels are often named after the init.
    base_config: Any = None
    base_generation: Any = None
    usual_settings: dict[str, Any] | None = None  # what its files say of both
    positions = PositionTables()
    statistics = UnsavedStatistics()
    is_of_task_model = False
    base_class: dict[str, str] | None = None
    is_doubled = False  # it has a LoRA-GA run's rank, and sits on a plain adapter

    @classmethod
    def of(cls, config: LoraConfig, sizes: Sizes) -> Any:
        ours = with_sizes(config, sizes)
        ours.__class__ = cls
        return ours

    @property
    def layer_replication(self) -> Any:
        """PEFT reads this field before it touches any layer, so it tells us of a new adapter."""
        if (addition := peft_private.addition_under_way()) is not None:
            self.before_it_is_added(addition)
        return self.__dict__["layer_replication"]

    @layer_replication.setter
    def layer_replication(self, value: Any) -> None:
        self.__dict__["layer_replication"] = value

    def before_it_is_added(self, addition: peft_private.Addition) -> None:
        """A fresh adapter is no part of this run, and may be on another base. Only a split layer can start
        it where the run started."""
        if self.record is None:
            return
        is_here = getattr(addition.configs.get(self.origin or ""), "record", None) == self.record
        if is_here and any(self.origin in splits_of(layer) for layer in addition.layers):
            return
        plain = copy.copy(self)  # the run may still be using this one
        plain.record, plain.whitening, plain.origin, plain.base_config = None, Whitening(), None, None
        plain.base_generation, plain.statistics = None, UnsavedStatistics()
        plain.is_doubled = self.record.split
        addition.configs[addition.adapter] = plain

    def follow(self, base_model: nn.Module) -> None:
        self.statistics = UnsavedStatistics.of(base_model)
        if isinstance(config := getattr(base_model, "config", None), PretrainedConfig):
            self.base_config, self.is_of_task_model = config, has_labels(base_model)
            self.base_generation = getattr(base_model, "generation_config", None)
            self.positions = PositionTables.of(base_model)
            cls = type(base_model)
            self.base_class = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
            self.usual_settings = overrides.usual_settings(config, self.base_generation)

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        # A PeftModel names the base's class where no task does, and a merge needs it. transformers does not.
        kwargs.setdefault("auto_mapping_dict", None if self.task_type else self.base_class)
        super().save_pretrained(save_directory, **kwargs)
        self.save_own_files(Path(save_directory))
        if changed := self.statistics.changed():
            warn(
                f"The running statistics of {listed(changed, 3)} have changed, and this save leaves them "
                "out, so it will give other outputs on the original base. Save the model's buffers too."
            )

    def save_own_files(self, folder: Path) -> None:
        write_extras(folder, self.whitening)
        if self.record is None:
            (folder / RECORD_FILE).unlink(missing_ok=True)
        else:
            run = self._of_the_base(self.record)
            replace(self.record, model_config=run or None).write(folder)
            self._warn_of_unsaved_tokens(run, folder / WEIGHTS_FILE)

    def _warn_of_unsaved_tokens(self, run: dict[str, Any], weights: Path) -> None:
        """Now the user still has them. PEFT writes the weights before the config."""
        if self.usual_settings and weights.is_file():
            try:
                modelconfig.check_vocabulary(
                    run, self.usual_settings["config"], read_entries(weights).values()
                )
            except LoraGAError as error:
                warn(str(error))

    def _of_the_base(self, record: Record) -> dict[str, Any]:
        if (config := self.base_config) is None:
            return {}
        found = modelconfig.of_live_model(config, self.is_of_task_model)
        if self.positions.ignore("pad_token_id", found.get("pad_token_id")):
            found.pop("pad_token_id", None)
        if earlier := (record.model_config or {}).get("generation"):  # a resumed run need not set it again
            found["generation"] = earlier
        if self.usual_settings:
            found |= overrides.of_live_model(
                config, self.base_generation, self.usual_settings, self.positions.ignore
            )
        return found

    def take_over(self, record: Record, folder: Path) -> None:
        """Carry on with the run that was saved in `folder`."""
        offset = self.record.settings.get("offset", "adapter") if self.record else "adapter"
        self.whitening = Whitening({} if record.split else read_extras(folder))
        self.record, self.pending = record.continued(offset), False
        if self.base_config is not None:
            overrides.warn_if_not_set((record.model_config or {}).get("overrides", {}), self.base_config)


WidenedConfig = RecordedConfig  # its name in models that the first release pickled


def with_sizes(config: LoraConfig, sizes: Sizes) -> LoraConfig:
    config = copy.deepcopy(config)
    vars(config).update(sizes)
    return config


def record_to_continue(config: Any, folder: Path) -> Record | None:
    """The record of the checkpoint in `folder`, for an adapter that is to load it. Refuses another run's."""
    ours = getattr(config, "record", None)
    has_config = (folder / CONFIG_FILE).is_file()  # a sharded checkpoint has only our own files
    if ours is None or not (has_config or (folder / RECORD_FILE).is_file()):
        return None
    theirs = Record.read(folder)
    if theirs is not None and theirs.recipe != ours.recipe:
        raise LoraGAError(
            f"{folder} is a run of recipe={theirs.recipe!r}, and this model is set up for {ours.recipe!r}. "
            "Use the run's recipe, or loraga.resume(base_model, path)."
        )
    if has_config:
        check_same_size(read_json(folder / CONFIG_FILE), vars(config), folder)
    if theirs is not None:
        check_same_base(theirs.fingerprint, ours.fingerprint, str(folder))
    return theirs
