import json


def request(custom_id, **fields):
    body = {"prompt": f"Text {custom_id}", "max_tokens": 2, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def write(path, lines):
    """A string is written as it is."""
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def results(path):
    """By custom_id, which no two may share."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    by_id = {line["custom_id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id


def statuses(path):
    """The HTTP status of each line, or the code of its error."""
    return {
        name: line["error"]["code"] if line["error"] else line["response"]["status_code"]
        for name, line in results(path).items()
    }
