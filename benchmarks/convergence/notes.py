"""Made-up delivery notes, each with a terse record to write for it.

It is generated here from model-written templates. It describes nothing real.
"""

import random

_GOODS = ["apples", "bolts", "candles", "chairs", "lamps", "mugs", "nails", "pears", "ropes", "tiles"]
_TOWNS = ["Berlin", "Cairo", "Dublin", "Lima", "Madrid", "Oslo", "Paris", "Rome", "Tokyo", "Vienna"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
_HASTE = {"It is urgent.": "air", "Please hurry.": "air", "No rush.": "sea", "It can wait.": "sea"}
_NOTES = [
    "Send {count} {goods} to {town} on {day}. {haste}",
    "{town} needs {count} {goods} by {day}. {haste}",
    "{haste} On {day}, ship {count} {goods} to {town}.",
    "Our shop in {town} wants {goods}, {count} of them, for {day}. {haste}",
]


def delivery_notes(count: int) -> list[dict[str, str]]:
    """Rows with a `note` and its `record`. They all differ, and are the same on every call."""
    choose, records = random.Random(0).choice, dict[str, str]()
    while len(records) < count:
        goods, town, day, haste = map(choose, (_GOODS, _TOWNS, _DAYS, list(_HASTE)))
        number = choose(range(2, 100))
        note = choose(_NOTES).format(count=number, goods=goods, town=town, day=day, haste=haste)
        records[note] = f"to {town} | by {_HASTE[haste]} | {goods} x{number} | day {_DAYS.index(day) + 1}"
    return [{"note": note, "record": record} for note, record in records.items()]
