"""Finds the part of a prompt that identifies its conversation.

That is the shortest prefix which goes beyond what many prompts share. For a chat it normally ends with the first user
message. For raw prompts, and for chats that all open with the same examples, it is learned: a prefix that has been
continued in many ways is shared. Gateways that see the same kind of traffic learn the same, without talking.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import compress, count, islice, pairwise

_SHARED_AT = 8  # continuations
_REMEMBERED = 32_768  # prefixes
_TURNS = 32  # control tokens that serve as cuts


def _block_ends() -> list[int]:
    """Blocks grow with their offset, so that a long prompt has few. Prompts are told apart within 32,768 tokens."""
    ends = [16]
    while ends[-1] < 32_768:
        ends.append(ends[-1] + max(16, ends[-1] // 16))
    return ends


_BLOCK_ENDS = _block_ends()


class Prefixes:
    def __init__(self, control_ids: frozenset[int]) -> None:
        self._control_ids = control_ids
        self._continuations: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._continuations)

    def hash_of(self, prompt: Sequence[int], affinity: int | None, cache_salt: str = "") -> int | None:
        """The same in every process. None if the prompt has nothing of its own that is worth keeping cached.

        Each salt is learned apart, or where a request is sent would show what others have sent.
        """
        seed = int(cache_salt or "0", 16)
        chosen = previous = None
        for start, end in pairwise(self._cuts(prompt, affinity)):
            prefix = hash((previous or seed, *prompt[start:end]))  # hashes of integers are not randomised
            if previous is None or self._note(previous, prefix):
                chosen = prefix
            previous = prefix
        if previous is not None and len(self._continuations.get(previous, ())) >= _SHARED_AT:
            return None
        return chosen

    def _note(self, prefix: int, continuation: int) -> bool:
        """Remember that `prefix` went on so, and say whether it is shared."""
        seen = self._continuations.pop(prefix, ())
        if len(seen) < _SHARED_AT and continuation not in seen:
            seen += (continuation,)
        self._continuations[prefix] = seen
        if len(self._continuations) > _REMEMBERED:
            self._continuations.popitem(last=False)
        return len(seen) >= _SHARED_AT

    def _cuts(self, prompt: Sequence[int], affinity: int | None) -> list[int]:
        first = min(affinity, len(prompt)) if affinity else _BLOCK_ENDS[0]
        is_control = map(self._control_ids.__contains__, islice(prompt, first, _BLOCK_ENDS[-1]))
        ends = {first, *_BLOCK_ENDS, *islice(compress(count(first), is_control), _TURNS)}
        return [0, *sorted(end for end in ends if first <= end <= len(prompt))]
