"""The Python API: the HTTP API's operations, with no server. `tokenway` exports what is public of it."""

import logging

logging.getLogger("tokenway").addHandler(logging.NullHandler())  # the host decides where logs go
