"""A good request, spoiled in one place at a time."""

ODD_VALUES = [None, "", "x", -1, 2**64, [], [{}], {}, {"type": "x"}]


def mutations(value):
    if isinstance(value, dict):
        for key, child in value.items():
            yield {name: other for name, other in value.items() if name != key}
            for changed in (*ODD_VALUES, *mutations(child)):
                yield {**value, key: changed}
    elif isinstance(value, list):
        for i, child in enumerate(value):
            for changed in (None, *mutations(child)):
                yield [*value[:i], changed, *value[i + 1 :]]
