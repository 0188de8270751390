"""An ms-swift callback. Importing this registers it as `--callbacks loraga`.

ms-swift gives a callback no options, so they come from the variable LORAGA, as JSON.
"""

import json
import os
from pathlib import Path
from typing import Any

from swift.callbacks import callbacks_map
from swift.tuners import Swift

from loraga.checkpoint.record import Record
from loraga.errors import LoraGAError
from loraga.integrations.callback import LoraGACallback
from loraga.resuming import resume

_stock_load = Swift.from_pretrained


def _callback(args: Any, trainer: Any) -> LoraGACallback:
    try:
        options = {"recipe": "whitened", "iters": 8} | json.loads(os.environ.get("LORAGA", "{}"))
    except (ValueError, TypeError) as error:
        raise LoraGAError(f'LORAGA must be a JSON object, such as {{"lr": "auto"}}: {error}') from error
    return LoraGACallback(**options)


def _load(model: Any, model_id: str, *args: Any, **kwargs: Any) -> Any:
    """ms-swift loads a checkpoint before any callback exists, and would train a frozen half too."""
    record = Record.read(Path(model_id)) if kwargs.get("is_trainable") else None
    if record is not None and record.split:
        return resume(model, model_id)
    return _stock_load(model, model_id, *args, **kwargs)


callbacks_map["loraga"] = _callback
Swift.from_pretrained = staticmethod(_load)
