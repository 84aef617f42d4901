"""A first reading of the input, so that a mistake is found before a model loads."""

from tokenway.gateway.commands.batch.lines import BadLine, Input, Line
from tokenway.gateway.commands.batch.output import Origin, Output
from tokenway.gateway.commands.batch.replies import Fingerprints
from tokenway.gateway.errors import ConfigError

WHAT_A_FINGERPRINT_COVERS = "template, format, set of defaults or checkpoint"


def survey(lines: Input, output: Output) -> int:
    """Counts the lines. Raises unless each answer in the output is to one of them, as it now stands."""
    unmatched, count, bad = set(output.answered), 0, 0
    first_bad: BadLine | None = None
    for line in lines:
        count += 1
        if isinstance(line, BadLine):
            first_bad, bad = first_bad or line, bad + 1
            if line.custom_id in output.answered:
                cause = f"it answers line {line.number} of {lines.name}, which cannot be run ({line.cause})"
                raise ConfigError(f"{output.name} cannot be resumed: {cause}. Mend the line, or delete that answer")
        elif origin := output.answered.get(line.custom_id):
            _check_origin(line, origin, lines, output)
            unmatched.remove(line.custom_id)
    if bad == count:
        example = f". Line {first_bad.number}: {first_bad.cause}" if first_bad else ""
        raise ConfigError(f"{lines.name} holds no request (each is one JSON object, on one line){example}")
    if unmatched:
        cause = f"it answers {min(unmatched)!r:.200}, which is no request in {lines.name}"
        raise ConfigError(f"{output.name} belongs to another input: {cause}. Name another OUTPUT")
    return count


def check_fingerprints(output: Output, fingerprints: Fingerprints) -> None:
    """Raises if an answer in the output came from a model that is now set up otherwise."""
    for custom_id, origin in output.answered.items():
        current = fingerprints.get(origin.model)
        if origin.fingerprint and current and origin.fingerprint != current:
            cause = f"{custom_id!r:.200} was answered with another {WHAT_A_FINGERPRINT_COVERS}"
            raise ConfigError(f"{output.name} belongs to another set-up: {cause}. Restore that, or name another OUTPUT")


def _check_origin(line: Line, origin: Origin, lines: Input, output: Output) -> None:
    is_reordered = origin.order is not None and origin.order != line.order
    if origin.digest != line.digest or is_reordered:
        cause = f"its answer to {line.custom_id!r:.200} is not for what line {line.number} of {lines.name} asks"
        remedy = "Name another OUTPUT, or delete that answer"
        raise ConfigError(f"{output.name} belongs to another input: {cause}. {remedy}")
    if origin.model != line.model:
        before, now = (model or "no model by name" for model in (origin.model, line.model))
        cause = f"{line.custom_id!r:.200} was asked of {before}, and is now asked of {now}"
        raise ConfigError(f"{output.name} belongs to another model: {cause}. Name another OUTPUT")
