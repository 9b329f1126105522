"""What the tests of the steward share."""

import json
import urllib.request

from hkos.home import Home
from hkos_tcb.chain import Corrupt
from hkos_tcb.vault import Vault
from tests.e2e.conftest import TOOLS

CLERK = """
[agents.clerk]
tools = ["lookup", "refund", "pay"]
"""


def reconfigure(kernel, config):
    kernel.configure(config + TOOLS)


def lines(folder):
    """The log's lines as they lie in a state folder, an archive or what a restore set aside."""
    files = sorted((folder / "audit").glob("*.log"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def events(folder, kind):
    return [e for line in lines(folder) if (e := line["record"]["event"])["type"] == kind]


def references(folder):
    sealed = (line["record"].get("sealed", {}) for line in lines(folder))
    return {reference for each in sealed for parts in each.values() for reference in parts}


def readable(folder, wanted):
    """All that the folder's keys open, of these references."""
    vault, text = Vault(Home(folder)), b""
    for reference in wanted:
        try:
            text += vault.unseal(reference)
        except Corrupt:
            continue
    return text.decode()


def chat(url, key, *texts):
    """One request of a conversation at the gateway. The texts take turns."""
    roles = ["user", "assistant"]
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    body = json.dumps({"model": "default", "messages": messages}).encode()
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def refused(kernel, *arguments, status=1):
    done = kernel.run(*arguments)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr
