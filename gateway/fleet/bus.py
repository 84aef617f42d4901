"""How gateways reach each other."""

from collections.abc import Callable
from typing import Protocol


class Bus(Protocol):
    """Carries messages to the gateways that listen on a topic. It may lose them."""

    def listen(self, topic: str, hear: Callable[[bytes], None]) -> Callable[[], None]:
        """Returns a function that ends the listening."""

    def send(self, topic: str, message: bytes) -> None: ...
