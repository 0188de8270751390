"""An ms-swift callback. Importing this registers it as `--callbacks loraga`.

ms-swift gives a callback no options, so they come from the variable LORAGA, as JSON.
"""

import json
import os
from typing import Any

from swift.callbacks import callbacks_map

from loraga.errors import LoraGAError
from loraga.integrations.callback import LoraGACallback


def _callback(args: Any, trainer: Any) -> LoraGACallback:
    try:
        options = {"recipe": "whitened", "iters": 8} | json.loads(os.environ.get("LORAGA", "{}"))
    except (ValueError, TypeError) as error:
        raise LoraGAError(f'LORAGA must be a JSON object, such as {{"lr": "auto"}}: {error}') from error
    return LoraGACallback(**options)


callbacks_map["loraga"] = _callback
