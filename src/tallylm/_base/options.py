"""Settings as users type them."""

import json
import re
from typing import Any


def setting_of(pair: str) -> tuple[str, Any]:
    """`NAME=VALUE`, where a value that is neither JSON nor numbers like `0,0,1` is a string."""
    name, _, value = pair.partition("=")
    value = f"[{value}]" if re.fullmatch(r"\d+(,\d+)+", value) else value
    try:
        return name.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return name.replace("-", "_"), value
