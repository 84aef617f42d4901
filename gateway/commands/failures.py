"""A failure that the user can mend is one line, never a traceback."""

import sys
from collections.abc import Callable

from tokenway.backends import SetupError
from tokenway.gateway.errors import ApiError, ConfigError

INTERRUPTED = 130


def reporting_failures(work: Callable[[], int | None]) -> int:
    try:
        return work() or 0
    except (ConfigError, SetupError, ApiError) as error:
        print(f"tokenway: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
