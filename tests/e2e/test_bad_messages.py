import socket
import urllib.request

import psutil
import pytest
from msgspec import Raw, msgpack

import hkos
from hkos import wire
from hkos.address import address
from tests.kernel import eventually

AGENTS = """
[agents.one]
tools = ["refund"]
risk_budget = 10
[agents.two]
"""


class RawClient:
    """Speaks the wire form of docs/syscalls.md, without the SDK."""

    def __init__(self, kernel, name="gate.sock"):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(30)
        with address(kernel.home / "run/doors" / name) as path:
            self.socket.connect(path)
        self._file = self.socket.makefile("rb")

    def send(self, kind, body, task=""):
        self.socket.sendall(wire.frame(msgpack.encode([1, kind, body, task])))

    def receive(self):
        _, kind, body, _ = msgpack.decode(self._file.read(int.from_bytes(self._file.read(4))))
        return body if kind == "ok" else f"{body['code']}: {body['message']}"

    def call(self, kind, body, task=""):
        self.send(kind, body, task)
        return self.receive()

    def start(self, key):
        assert self.call("login", {"key": key}) is None
        return self.call("ctx_alloc", {})["task"]

    def close(self):
        self._file.close()
        self.socket.close()


def test_a_bad_message_gets_a_clear_error_and_harms_nobody_else(boot, mode):
    kernel = boot(AGENTS, mode)
    key, deep = kernel.key("one"), b"[" * 100_000 + b"]" * 100_000
    with hkos.connect(kernel.key("two")) as bystander:
        bystander.mem_write("note", "kept")

        for junk, answer in (
            (b"\xff\xff\xff\xff", "past the limit"),
            (b"GET / HTTP/1.1\r\n\r\n", "past the limit"),
            (wire.frame(b""), "must be [id, kind, body, task]"),
            (wire.frame(b"\x91" * 100_000), "must be [id, kind, body, task]"),
            (
                wire.frame(msgpack.encode([1, "ctx_alloc", {}])),
                "Denied: this connection has given no",
            ),
            (wire.frame(msgpack.encode([1, "login", {"key": "guess"}])), "Denied: this key is"),
        ):
            client = RawClient(kernel)
            client.socket.sendall(junk)
            assert answer in client.receive()
            assert client.socket.recv(1) == b""
            client.close()

        client = RawClient(kernel)
        task = client.start(key)
        nested = msgpack.decode(b"\x91" * 200 + b"\x01")
        for kind, body, answer in (
            ("CreateKey", {"agent": "two"}, "not a call that may be made here"),
            ("mem_read", {"key": 7}, "Expected `str`, got `int` - at `$.key`"),
            ("mem_read", {"key": "a", "agent": "two"}, "unknown field `agent`"),
            ("mem_read", {"key": "a" * 513}, "length <= 512"),
            ("mem_read", {"key": "a\x1b[2J"}, "control character"),
            ("mem_read", Raw(b"\x81\xa3key\xa2\xff\xfe"), "malformed mem_read"),
            ("mem_write", {"key": "a", "value": b"{"}, "must be JSON"),
            ("mem_write", {"key": "a", "value": b'"\xff"'}, "must be JSON"),
            ("mem_write", {"key": "a", "value": deep}, "must be JSON"),
            ("mem_write", {"key": "a", "value": b"1" * (5 << 20)}, "length <= 4194304"),
            ("irrev_commit", {"tool": "refund", "args": b"[1]"}, "must be a JSON object"),
            ("irrev_commit", {"tool": "refund", "args": b'{"amount": NaN}'}, "must be a JSON"),
            (
                "irrev_commit",
                {"tool": "refund", "args": b'{"a":%b}' % deep[99_900:-99_900]},
                "nested",
            ),
            (
                "irrev_commit",
                {"tool": "refund", "args": b'{"a":[%b0]}' % (b"0," * 10**5)},
                "100000",
            ),
            ("llm_infer", {"prompt": {"messages": [{}] * 20_001}}, "length <= 20000"),
            ("fork", {"risk_budget": float("nan")}, "malformed fork"),
            ("fork", {"token_budget": -1}, "malformed fork"),
            ("llm_infer", {"prompt": {"messages": []}}, "length >= 1"),
            ("llm_infer", {"prompt": {"messages": [{"content": "x"}]}}, "needs a role"),
            ("llm_infer", {"prompt": {"messages": [{"role": "user", "x": nested}]}}, "nested"),
            ("login", {"key": key}, "has a key already"),
        ):
            reply = client.call(kind, body, task)
            assert reply.startswith("Invalid"), reply
            assert answer in reply
        assert client.call("mem_read", {"key": "note"}, bystander.id).startswith("Denied")
        assert client.call("mem_write", {"key": "a", "value": b"1"}, task) == 2

        thief = RawClient(kernel)
        thief.call("login", {"key": key, "resume": [bystander.id]})
        assert thief.call("mem_read", {"key": "note"}, bystander.id).startswith("Denied")
        thief.close()
        client.close()

        assert bystander.mem_read("note") == "kept"
        eventually(lambda: [row["id"] for row in kernel.json("ps")] == [bystander.id])
    assert {process["restarts"] for process in kernel.json("status")["processes"]} == {0}
    assert kernel.json("audit", "verify", "--payloads")["ok"]


def test_a_tool_gets_exactly_the_arguments_that_were_priced(boot):
    kernel = boot(AGENTS)
    client = RawClient(kernel)
    task = client.start(kernel.key("one"))
    client.call("irrev_commit", {"tool": "refund", "args": b'{"amount": 999, "amount": 1}'}, task)
    client.close()
    assert kernel.paid() == ['{"amount": 1, "account": "acct-7"}']
    assert kernel.budget("agent one")["spent"] == 1


def test_a_client_that_never_reads_stalls_only_itself(boot):
    kernel = boot(AGENTS)
    key, client = kernel.key("one"), RawClient(kernel)
    task = client.start(key)
    client.call("mem_write", {"key": "big", "value": b'"%b"' % (b"x" * (1 << 20))}, task)
    requests = (msgpack.encode([n, "mem_read", {"key": "big"}, task]) for n in range(2, 2000))
    client.socket.sendall(b"".join(map(wire.frame, requests)))
    with hkos.connect(key) as other:
        assert len(other.mem_read("big")) == 1 << 20
    assert psutil.Process(kernel.pids()["fastpath"]).memory_info().rss < 300 << 20
    client.close()


def test_a_client_can_go_on_sending_with_a_large_answer_unread(boot):
    kernel = boot(AGENTS)
    client, big = RawClient(kernel), {"key": "big", "value": b'"%b"' % (b"x" * (3 << 20))}
    task = client.start(kernel.key("one"))
    client.call("mem_write", big, task)
    client.send("mem_read", {"key": "big"}, task)
    client.socket.recv(1, socket.MSG_PEEK)
    client.send("mem_write", big, task)
    assert (client.receive()["version"], client.receive()) == (1, 2)
    client.close()


def test_the_sdk_refuses_what_it_cannot_send_and_keeps_its_task(boot):
    with hkos.connect(boot(AGENTS).key("one")) as task:
        for bad in (
            lambda: task.mem_write("a", "x" * (17 << 20)),
            lambda: task.mem_write("a", {1, 2}),
            lambda: task.mem_write("a", "\ud800"),
            lambda: task.mem_read(object()),
            lambda: task.llm_infer("hi", max_token=5),
            lambda: task.tool_invoke("refund", ["amount"]),
        ):
            with pytest.raises(hkos.Invalid):
                bad()
        assert task.mem_write("a", 1) == 1


def test_the_operator_socket_takes_only_its_own_verbs(boot):
    kernel = boot(AGENTS)
    client = RawClient(kernel, "operator.sock")
    assert "not a call that may be made here" in client.call("Unseal", {"reference": "0:0:1:00"})
    client.close()
    with urllib.request.urlopen(kernel.json("status")["url"] + "/health") as health:
        assert health.status == 200
