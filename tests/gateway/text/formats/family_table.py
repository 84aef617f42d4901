"""Prints the table of families in docs/formats.md: `python -m tests.gateway.text.formats.family_table`."""

import re
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

from tests.gateway.text.formats.parsing import Speaker
from tests.support.published_templates import stand_in_model, templates


@cache
def speaker(name):
    with tempfile.TemporaryDirectory() as folder:
        return Speaker(stand_in_model(Path(folder), templates()[name].read_text()))


def rows():
    names = defaultdict(dict)
    for name in templates():
        format = speaker(name).format
        names[format.call_name or "~", format.reasoning_name or "~"][re.sub(r"_v\d+$", "", name)] = None
    for formats in sorted(names):
        cells = ["none" if name == "~" else name if " " in name else f"`{name}`" for name in formats]
        yield f"| {' | '.join(cells)} | {', '.join(sorted(names[formats], key=str.lower))} |"


if __name__ == "__main__":
    print(*rows(), sep="\n")
