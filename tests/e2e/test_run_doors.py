"""The gate's end of a run, with a launcher that the test drives, so that it can misbehave."""

import os
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from msgspec import msgpack

import hkos
from hkos import dial
from hkos.abi.runs import HOST, SDK_LINE_VARIABLE, SDK_PORT_VARIABLE, Bind
from hkos.address import address
from hkos.home import Home
from hkos.tether import Tether
from hkos_fastpath.gate.runs import MAX_CONNECTIONS_PER_RUN
from tests.e2e.doors import APIS, Doors
from tests.kernel import eventually

CONFIG = """
[agents.clerk]
tools = ["lookup", "ticket", "pay", "refund"]
risk_budget = 1000

[agents.boss]
tools = ["*"]
"""


class Launcher:
    def __init__(self, kernel, command=("agent",)):
        self.tether = Tether(Home(kernel.home), "clerk", list(command), None)
        self.id, self.heard, self.obeys = self.tether.task.id, [], True
        self.doors = {name: socket.create_server((HOST, 0)) for name in ("http", "sdk")}
        self.port = {name: door.getsockname()[1] for name, door in self.doors.items()}
        self.tether.bind(self.doors)
        self.stop = threading.Event()

    def listen(self):
        while not self.stop.is_set():
            if select.select([self.tether], [], [], 0.02)[0] and (state := self.tether.hear()):
                self.heard.append(state)
                if self.obeys:
                    self.tether.confirm(state)
                if state == "ended":
                    return


@pytest.fixture
def launched(monkeypatch):
    @contextmanager
    def launch(kernel, *command):
        launcher = Launcher(kernel, *command)
        monkeypatch.setenv(SDK_PORT_VARIABLE, str(launcher.port["sdk"]))
        with ThreadPoolExecutor() as pool:
            listening = pool.submit(launcher.listen)
            try:
                eventually(lambda: launcher.heard)
                yield launcher
            finally:
                launcher.stop.set()
        listening.result()
        launcher.tether.close("exited")

    return launch


def test_every_door_is_the_one_task_whatever_key_or_name_is_given(boot, launched, mode):
    kernel = boot(CONFIG, mode)
    other = kernel.key("boss")
    with launched(kernel) as run:
        doors = Doors(f"http://{HOST}:{run.port['http']}", other)
        for api in APIS:
            assert doors.ask(api, extra_headers={"x-hkos-task": api}).text == "ok"
        with hkos.connect(key=other) as task:
            assert (task.id, task.agent) == (run.id, "clerk")
            with pytest.raises(hkos.Denied):
                task.tool_invoke("nap", {"seconds": 0})
        with hkos.connect() as again:  # Closing the first handle ended nothing.
            assert again.llm_infer("hello").text == "ok"
        assert [task["id"] for task in kernel.json("ps")] == [run.id]
    assert [record["task"] for record in kernel.records("Inferred")] == [run.id] * 4
    assert kernel.json("ps") == []


def test_narrowing_makes_a_child_that_ends_with_its_connection(boot, launched):
    kernel = boot(CONFIG)
    with launched(kernel) as run:
        with hkos.connect(tools=["lookup"]) as child:
            assert {t["id"]: t["parent"] for t in kernel.json("ps")}[child.id] == run.id
            with pytest.raises(hkos.Denied):
                child.tool_invoke("ticket")
        with pytest.raises(hkos.Denied):
            hkos.connect(tools=["nap"])
        assert [task["id"] for task in kernel.json("ps")] == [run.id]


def test_the_command_vouches_for_a_target(boot, launched):
    kernel = boot(CONFIG)
    with launched(kernel, ["agent", "pay acct-12"]), hkos.connect() as task:
        task.tool_invoke("ticket")
        assert task.irrev_commit("pay", {"amount": 1, "account": "acct-12"}) == {"paid": 1}
        with pytest.raises(hkos.ApprovalPending):
            task.irrev_commit("pay", {"amount": 1, "account": "acct-666"})


def test_a_line_gives_each_caller_a_connection(boot, monkeypatch):
    kernel = boot(CONFIG)
    tether, (calling, answering) = Tether(Home(kernel.home), "clerk", [], None), dial.make_line()
    tether.bind({"line": answering})
    monkeypatch.setenv(SDK_LINE_VARIABLE, str(calling.fileno()))
    reader, writer = os.pipe()
    socket.send_fds(calling, [b"sdk"], [reader])  # not a socket
    calling.send(b"sdk")  # nothing at all
    with hkos.connect() as one, hkos.connect() as two:
        assert one.id == two.id == tether.task.id
        assert one.llm_infer("hello").text == two.llm_infer("hello").text == "ok"
    os.close(reader)
    with pytest.raises(BrokenPipeError):  # The gate has kept no copy.
        os.write(writer, b".")


def test_an_order_that_the_launcher_does_not_confirm_says_so_and_still_binds(boot, launched):
    kernel = boot(CONFIG)
    with launched(kernel) as run, hkos.connect() as task:
        run.obeys = False
        killed = kernel.run("kill", run.id)
        assert (killed.returncode, "has not yet confirmed" in killed.stderr) == (1, True)
        with pytest.raises(hkos.KernelError):
            task.irrev_commit("refund", {"amount": 1})
    assert kernel.paid() == []


@pytest.mark.parametrize("verb", ["pause", "kill", "revoke"])
def test_an_order_for_a_launcher_that_has_not_bound_is_not_confirmed(boot, verb):
    kernel = boot(CONFIG)
    tether = Tether(Home(kernel.home), "clerk", [], None)
    assert "has not yet confirmed" in kernel.run(verb, tether.task.id).stderr
    tether.bind({})
    assert tether.hear() == ("paused" if verb == "pause" else "ended")


def test_a_run_ends_when_its_launcher_dies(boot):
    kernel = boot(CONFIG)
    run = Launcher(kernel)
    assert run.tether.hear() == "running"
    with socket.create_connection((HOST, run.port["http"])) as idle:
        idle.sendall(b"GET /health HTTP/1.1\r\nhost: kernel\r\n\r\n")
        with idle.makefile("rb") as answer:
            assert b"200" in answer.readline()
        socket.socket(fileno=os.dup(run.tether.fileno())).shutdown(socket.SHUT_RDWR)
        eventually(lambda: kernel.json("ps") == [])
        idle.settimeout(10)
        with suppress(ConnectionResetError):
            while idle.recv(1024):  # It times out, unless the gate has hung up.
                pass


def test_a_run_outlives_its_gate_and_stays_paused(boot, launched):
    kernel = boot(CONFIG)
    with launched(kernel) as run, hkos.connect() as task, ThreadPoolExecutor() as pool:
        child = task.fork()
        kernel.cli("pause", run.id)
        kernel.kill("fastpath")
        eventually(lambda: run.heard == ["running", "paused", "paused"])
        asked = pool.submit(child.llm_infer, "hello")
        assert kernel.records("Inferred") == []
        kernel.cli("resume", run.id)
        assert asked.result().text == "ok"


@pytest.mark.parametrize("claim", ["no key", "another's key", "rubbish"])
def test_nobody_else_can_bind_a_run(boot, launched, claim):
    kernel = boot(CONFIG)
    waiting = Tether(Home(kernel.home), "clerk", [], None)
    key = kernel.key("clerk") if claim == "another's key" else "hkos-none"
    message = msgpack.encode(Bind(key, waiting.task.id, ["http"], ""))
    door = socket.create_server((HOST, 0))
    with door, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        with address(Home(kernel.home).runs_socket) as name:
            link.connect(name)
        socket.send_fds(link, [b"\xc1" if claim == "rubbish" else message], [door.fileno()])
        assert (link.recv(16), link.recv(16)) == (b"ended", b"")
        waiting.bind({"http": door})
        assert waiting.hear() == "running"


def test_a_run_that_floods_its_door_starves_nobody_else(boot, launched):
    kernel = boot(CONFIG)
    with launched(kernel) as flooder, launched(kernel):
        door = HOST, flooder.port["http"]
        held = [socket.create_connection(door) for _ in range(MAX_CONNECTIONS_PER_RUN + 1)]
        assert held[-1].recv(1) == b""
        with hkos.connect() as task:
            assert task.llm_infer("hello").text == "ok"
        for connection in held:
            connection.close()
        assert Doors(f"http://{door[0]}:{door[1]}", "any").ask("chat").text == "ok"
