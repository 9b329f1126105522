"""Content for the tests."""


def filler(word, size_bytes=300):
    return f"{word} " * (size_bytes // (len(word) + 1))


def exchange(id, result, tool="browse"):
    call = {"id": id, "type": "function", "function": {"name": tool, "arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def names(faulted):
    return [page.key for page in faulted.pages]
