"""A first reading of the input, so that a mistake is found before a model loads."""

from tokenway.gateway.commands.batch.lines import BadLine, Input, Line
from tokenway.gateway.commands.batch.output import Origin, Output
from tokenway.gateway.errors import ConfigError


def survey(lines: Input, output: Output) -> int:
    """Counts the lines. Raises unless each answer in the output is to one of them, as it now stands."""
    unmatched, count, bad = set(output.answered), 0, 0
    first_bad: BadLine | None = None
    for line in lines:
        count += 1
        if isinstance(line, BadLine):
            first_bad, bad = first_bad or line, bad + 1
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


def _check_origin(line: Line, origin: Origin, lines: Input, output: Output) -> None:
    if origin.digest != line.digest:
        cause = f"its answer to {line.custom_id!r:.200} is not for what line {line.number} of {lines.name} asks"
        remedy = "Name another OUTPUT, or delete that answer"
        raise ConfigError(f"{output.name} belongs to another input: {cause}. {remedy}")
    if origin.model != line.model:
        before, now = (model or "no model by name" for model in (origin.model, line.model))
        cause = f"{line.custom_id!r:.200} was asked of {before}, and is now asked of {now}"
        raise ConfigError(f"{output.name} belongs to another model: {cause}. Name another OUTPUT")
