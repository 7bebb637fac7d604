"""Settings as users type them."""

import json
from typing import Any


def setting_of(pair: str) -> tuple[str, Any]:
    """`NAME=VALUE`, where a value that is not JSON is a string."""
    name, _, value = pair.partition("=")
    try:
        return name.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return name.replace("-", "_"), value
