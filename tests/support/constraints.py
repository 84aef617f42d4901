"""Constraints as the gateway checks them, for tests that need no model."""

from tokenway.gateway.text.constraints.checks import check_constraint, fault_of, normalized


def prepare_constraint(constraint, param):
    """Raises unless a grammar can enforce all of it."""
    prepared = normalized(constraint, param)
    check_constraint(prepared, param)
    return prepared


def conforms(constraint, text):
    return fault_of(constraint, text) is None
