"""The `name=value,name,...` lists that `--preprocess` and `--tokenizer` take."""

from __future__ import annotations

import re
from collections.abc import Collection

from trtamp.errors import InputError, suggestion

# A comma before a number belongs to a value, as in mean=0.5,0.5,0.5.
_SEPARATOR = re.compile(r"[,;]\s*+(?![-+.\d])")


def parse_settings(text: str, known: Collection[str], option: str) -> dict[str, str]:
    """Values by name, in the order given. A name that stands alone has the value ""."""
    settings: dict[str, str] = {}
    for item in filter(str.strip, _SEPARATOR.split(text)):
        name, _, value = item.partition("=")
        name = name.strip().lower().replace("_", "-")
        if name not in known:
            hint = suggestion(name[:40], known) or f" Choose from {', '.join(known)}, with commas between them."
            raise InputError(f"{option} has no setting {name[:40]!r}.{hint}")
        if name in settings:
            raise InputError(f"{option} has {name} twice. Give it once.")
        settings[name] = value.strip()
    return settings
