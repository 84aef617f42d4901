"""The books of the KV cache: which sequence holds which cell, and which prefixes can be used again."""

from collections.abc import Sequence

import numpy as np

from tokenway.backends.local.arrays import Ids
from tokenway.backends.local.model import Model

EVICTION_STEP = 64  # tokens; evicting one at a time would call the model on every step of a full cache
RUN_CELLS = 256  # a growing sequence takes this many at once, so that attention can read them as one block
NO_CELLS = np.empty(0, np.int64)


def common_length(left: Ids, right: Ids) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length


def outside_images(tokens: Sequence[int] | Ids, length: int) -> int:
    """`length`, or the start of the image that it would cut. An image is a run of one negative number."""
    while 0 < length < len(tokens) and tokens[length - 1] == tokens[length] < 0:
        length -= 1
    return length


class Slot:
    """One sequence in the cache."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.salt = ""  # only requests with this `cache_salt` may use its tokens
        self.tokens: Ids = np.empty(0, np.int64)
        self.cells: Ids = np.empty(0, np.int64)  # one for each token
        self.spare: Ids = NO_CELLS  # for its next tokens, unless another sequence has more need of them
        self.computed = 0  # how many of the cells are filled


class PrefixCache:
    """Cells are counted by reference, so a shared prefix takes room once. Idle slots stay until room is needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        size = model.limits.cache_tokens
        self._slots = [Slot(index) for index in range(model.limits.slots)]
        self._idle = list(self._slots)  # least recently used first
        self._is_free = np.ones(size, np.bool_)
        self._run_cells = min(RUN_CELLS, size // (16 * model.limits.max_concurrency))
        self._holders = np.zeros(size, np.int32)
        self._running_holders = np.zeros(size, np.int32)

    def find(self, tokens: Ids, salt: str) -> tuple[Slot, int]:
        """The slot of this salt that has computed the longest prefix of `tokens`, and that prefix's length."""
        own = (slot for slot in self._slots if slot.salt == salt)
        matches = ((slot, common_length(slot.tokens[: slot.computed], tokens)) for slot in own)
        usable = ((slot, length) for slot, length in matches if length and self._model.holds(slot.index, length))
        return max(usable, key=lambda match: (match[1], -match[0].computed), default=(self._slots[0], 0))

    def room(self, source: Slot, shared: int) -> int:
        """How long a new sequence could be that begins with `shared` tokens of `source`."""
        unused = len(self._holders) - np.count_nonzero(self._running_holders)
        return int(unused + np.count_nonzero(self._running_holders[source.cells[:shared]]))

    def acquire(self, source: Slot, shared: int, salt: str) -> Slot:
        """A slot that begins with `shared` tokens of `source`."""
        continues_source = shared > 0 and source.computed - shared <= 1 and source in self._idle
        empty = (slot for slot in self._idle if not slot.computed)
        slot = source if continues_source else next(empty, self._idle[0])
        self._idle.remove(slot)
        slot.salt = salt
        self._truncate(slot, shared if slot is source else 0)
        if slot is not source and shared:
            self._model.share(source.index, slot.index, shared)
            slot.tokens, slot.cells, slot.computed = source.tokens[:shared], source.cells[:shared], shared
            self._holders[slot.cells] += 1
        self._running_holders[slot.cells] += 1
        for idle in self._idle:  # before the new tokens take cells, so that those can lie low
            if idle.computed and self._holders[idle.cells[-1]] == 1:
                self._model.set_aside(idle.index, int(np.count_nonzero(self._holders[idle.cells] > 1)))
        return slot

    def extend(self, slot: Slot, tokens: Sequence[int]) -> bool:
        """Reserve a cell for each token. False when the running sequences leave too few."""
        if (missing := len(tokens) - len(slot.spare)) > 0:
            if not self._make_room(missing, slot):
                return False
            taken = np.flatnonzero(self._is_free)[: missing + self._run_cells]  # low, so unused memory stays untouched
            self._is_free[taken] = False
            slot.spare = np.concatenate((slot.spare, taken))
        cells, slot.spare = slot.spare[: len(tokens)], slot.spare[len(tokens) :]
        self._holders[cells] = self._running_holders[cells] = 1
        slot.tokens = np.concatenate((slot.tokens, np.array(tokens, np.int64)))
        slot.cells = np.concatenate((slot.cells, cells))
        return True

    def take_back(self, slot: Slot) -> None:
        """Forget a running slot's tokens beyond `computed`. Its next tokens get their cells."""
        cells = slot.cells[slot.computed :]
        self._truncate(slot, slot.computed)
        self._running_holders[cells], self._is_free[cells] = 0, False
        slot.spare = np.concatenate((cells, slot.spare))

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self._running_holders[slot.cells] -= 1
        self._truncate(slot, slot.computed if keep and self._model.limits.reuses_prefixes else 0)
        self._free_spare(slot)
        self._idle.append(slot)

    def _make_room(self, wanted: int, taker: Slot) -> bool:
        while (missing := wanted - int(np.count_nonzero(self._is_free))) > 0:
            if oldest := next((idle for idle in self._idle if idle.computed), None):
                kept = max(0, oldest.computed - max(missing, EVICTION_STEP))
                self._truncate(oldest, outside_images(oldest.tokens, kept))
            elif other := next((slot for slot in self._slots if len(slot.spare) and slot is not taker), None):
                self._free_spare(other)
            else:
                return False
        return True

    def _free_spare(self, slot: Slot) -> None:
        self._is_free[slot.spare], slot.spare = True, NO_CELLS

    def _truncate(self, slot: Slot, length: int) -> None:
        dropped = slot.cells[length:]
        if len(dropped):
            self._model.truncate(slot.index, length)
            self._holders[dropped] -= 1
            self._is_free[dropped] = self._holders[dropped] == 0
        slot.tokens, slot.cells, slot.computed = slot.tokens[:length], slot.cells[:length], length
