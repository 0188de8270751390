"""What the loss is multiplied by in fp16, so that its gradients neither vanish nor overflow."""

import math
from collections.abc import Callable

# The scale stays this far below one that was seen to work, to leave room for later batches.
HEADROOM = 32
# An easy batch has faint gradients. So the scale is found again for a loss that is this many times larger.
GROWTH = 4
# After an overflow the search goes down by this factor. A cross-entropy's does so twice at most.
STEP, USUAL_STEPS, MOST_TRIALS = 16, 2, 16
# A gradient whose largest entry is faint is lifted until it is loud. That leaves later batches no room, so
# while the loss's size sets the scale, it is done only near underflow.
NEAR_UNDERFLOW, FAINT, LOUD = 2.0**-4, 2.0**6, 2.0**12


class LossScale:
    """Ranks whose passes are in step must give it the same lists, with an entry for each of them."""

    def __init__(self) -> None:
        self.value = 1.0
        self._last_found = 2.0**16
        self._size = 0.0  # of the loss in hand
        self._suits_up_to = -1.0
        # The terms of a policy gradient's loss cancel, so its size tells nothing of its gradient's.
        self._tries_each_batch = False

    def suits(self, losses: list[float]) -> bool:
        """If not, call `find`. A batch with no label has a loss of NaN."""
        finite = list(filter(math.isfinite, losses))
        self._size = max(map(abs, finite), default=0)
        self._tries_each_batch |= any(loss <= 0 for loss in finite)
        return self._size <= self._suits_up_to and not self._tries_each_batch

    def find(self, trial: Callable[[bool], list[float]]) -> None:
        """`trial(is_first)` runs a pass at `value`, and gives the gradients' largest entries, or inf."""
        by_the_loss = 2.0 ** (16 - math.frexp(self._size)[1])
        self.value = self._last_found if self._tries_each_batch else by_the_loss
        overflows = 0
        for number in range(MOST_TRIALS):
            peak = max(peaks := trial(number == 0))
            if peak == math.inf:
                self.value /= STEP
                overflows += 1
            elif 0 < peak < (FAINT if self._tries_each_batch else NEAR_UNDERFLOW) and not overflows:
                self.value *= LOUD / 2.0 ** math.frexp(peak)[1]
                self._tries_each_batch = True
            else:
                break
        self._suits_up_to = -1
        if all(0 < peak < math.inf for peak in peaks):
            self._last_found, self._suits_up_to = self.value, GROWTH * self._size
            self._tries_each_batch |= overflows > USUAL_STEPS
        self.value /= HEADROOM
