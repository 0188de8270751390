"""PEFT does not pass its model to a layer factory, nor Trainer itself to a callback."""

import traceback
from typing import Any


def calling_instance(cls: type) -> Any:
    """The nearest `cls` object whose method is on the call stack, or None."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner for owner in owners if isinstance(owner, cls)), None)
