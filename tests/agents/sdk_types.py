"""The SDKs build their types from whatever arrives. Here the same types must hold strictly."""

import json
from functools import cache

from pydantic import TypeAdapter

_adapter = cache(TypeAdapter)


def strictly(sdk_type, data):
    return _adapter(sdk_type).validate_json(json.dumps(data), strict=True)
