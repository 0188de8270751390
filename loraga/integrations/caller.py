"""PEFT does not pass its model to a layer factory, nor Trainer itself or its checkpoint to a callback."""

import traceback
from typing import Any


def calling_instance(cls: type) -> Any:
    """The nearest `cls` object whose method is on the call stack, or None."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner for owner in owners if isinstance(owner, cls)), None)


def calling_argument(name: str) -> Any:
    """The value of `name` in the nearest function on the call stack that has it, or None."""
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    return next((scope[name] for scope in scopes if name in scope), None)
