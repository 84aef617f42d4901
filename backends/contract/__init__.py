"""The tests that every adapter should pass, for use with pytest. They need tokenway's `contract` extra."""

import pytest

# pytest explains a failed assert only in modules that it is told of before they are imported.
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in ("answers", "reference", "suite")))

from tokenway.backends.contract.answers import GREEDY, Answer, ask  # noqa: E402
from tokenway.backends.contract.reference import MODEL, Reference  # noqa: E402
from tokenway.backends.contract.suite import BackendContract, Engine  # noqa: E402

__all__ = ["GREEDY", "MODEL", "Answer", "BackendContract", "Engine", "Reference", "ask"]
