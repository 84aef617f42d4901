"""The backend interface, and one adapter for each engine."""

from tokenway.backends.interface import (
    Backend,
    Capabilities,
    Constraint,
    ConstraintKind,
    EngineError,
    EngineSpec,
    OverloadedError,
    Pair,
    RequestError,
    Sampling,
    Score,
    SetupError,
    Step,
    TokenRequest,
    UnreachableError,
    Vocabulary,
)

__all__ = [
    "Backend",
    "Capabilities",
    "Constraint",
    "ConstraintKind",
    "EngineError",
    "EngineSpec",
    "OverloadedError",
    "Pair",
    "RequestError",
    "Sampling",
    "Score",
    "SetupError",
    "Step",
    "TokenRequest",
    "UnreachableError",
    "Vocabulary",
]
