"""Reading the call stack, where a library offers no other way to know.

PEFT does not pass its model to a layer factory, nor Trainer itself or its checkpoint to a callback, and a
state dict's hook is not told what the dict is for.
"""

import sys
import traceback
from typing import Any


def calling_instance(cls: type) -> Any:
    """The nearest `cls` object whose method is on the call stack, or None."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((owner for owner in owners if isinstance(owner, cls)), None)


def calling_argument(name: str) -> Any:
    """The value of `name` in the nearest function on the call stack that has it, or None."""
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((scope[name] for scope in scopes if name in scope), None)


def calling_scope(function: str, package: str) -> dict[str, Any] | None:
    """The variables of the nearest call of that package's function, or None if it is not on the stack."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__", "").startswith(package):
            return frame.f_locals
    return None
