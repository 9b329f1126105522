"""Finding a shared kernel, and the folder that it is found by."""

import os
import socket
import stat
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

import hkos
from hkos.address import address
from tests.users.rig import BLUE, RED, SERVICE, STRANGER, TEAMS, connect

MODEL = '[models.default]\nurl = "http://127.0.0.1:9/v1"\n'
PRIVATE = f"[agents.mine]\n{MODEL}"
SHARED = f'[domains.one]\nusers = ["{RED}"]\n[agents.ours]\ndomain = "one"\n{MODEL}'


@contextmanager
def locking_everything(user, folder):
    """Takes each lock that reading a file allows, and keeps it."""
    program = """
import contextlib, fcntl, os, pathlib, sys
for path in (folder := pathlib.Path(sys.argv[1]), *filter(os.path.isfile, folder.iterdir())):
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    print(path.name, end=" ")
print(flush=True)
sys.stdin.read()
"""
    with user.start("-c", program, folder) as process:
        assert "sign" in process.stdout.readline()
        yield


@pytest.mark.parametrize("uid", [0, SERVICE])
def test_a_lobby_outlives_no_kernel_and_a_strangers_locks_stop_none(site, uid):
    kernel = site.kernel(uid, SHARED).up()
    assert stat.S_IMODE(kernel.home.stat().st_mode) == 0o700
    assert (kernel.home / "run/doors").resolve() == kernel.lobby
    kernel.crash()
    with locking_everything(site.stranger, kernel.lobby):
        assert "no kernel is running" in site.red.refused("ps")
        assert "ask its owner" in site.red.refused("ps", HKOS_HOME=str(kernel.home))
        with kernel:
            assert site.red.json("ps") == []
    assert not [path for path in site.base.rglob("*") if not path.is_dir()]
    assert kernel.lobby.exists() == bool(uid)


def test_a_lobby_that_cannot_be_made_is_explained(site):
    kernel = site.kernel(SERVICE, SHARED, prepared=False)
    step = f"sudo install -d -m 755 -o {SERVICE} {kernel.lobby}"
    for command in (("up", "--detach"), ("doctor",)):
        done = kernel.run(*command)
        assert (done.returncode, step in done.stderr + done.stdout) == (1, True)
    assert os.system(step.removeprefix("sudo ")) == 0
    with kernel:
        assert f"reach it in {kernel.lobby}" in kernel.cli("doctor")


def test_a_lobby_that_another_could_plant_is_neither_used_nor_trusted(site):
    kernel = site.kernel(0, SHARED)
    planted = site.folder(f"run/{kernel.lobby.name}", STRANGER, 0o755)
    (planted / "theirs").touch()
    assert f"another user could change {planted}" in kernel.run("up", "--detach").stderr
    (planted / "theirs").unlink()
    planted.rmdir()
    with kernel:
        site.base.chmod(0o1777)
        assert "no kernel is running" in site.red.refused("ps")
        site.base.chmod(0o755)
        site.red.cli("ps")
    site.base.chmod(0o1777)
    assert f"another user could change {site.base}" in kernel.run("up", "--detach").stderr


def test_ones_own_kernel_comes_first_and_several_shared_ones_are_named(site):
    red, where = site.red, "from hkos.home import Home; print(Home.find().workspaces)"
    with site.kernel(SERVICE, SHARED) as first:
        own = red.folder / ".local/state/hkos"
        assert red.python("-c", where).stdout == f"{own}/workspaces\n"
        with site.kernel(0, SHARED, "second") as second:
            assert f"HKOS_HOME to '{first.home}' or '{second.home}'" in red.refused("ps")
            assert (
                str(second.home) in red.run("status", "--json", HKOS_HOME=str(second.home)).stdout
            )

        (red.work / "hkos.toml").write_text(f'[kernel]\nlisten = "127.0.0.1:0"\n{PRIVATE}')
        red.cli("up", "--detach")
        try:
            assert red.json("status")["home"] == str(own)
        finally:
            red.cli("down")
        assert red.json("status")["home"] == str(first.home)


def test_root_may_work_the_services_kernel_and_keeps_its_own_workspaces(site):
    root = type(site.red)(site, 0)
    with site.kernel(SERVICE, SHARED) as kernel:
        assert root.json("audit", "verify")["ok"]
        root.cli("reload")
        where = root.python("-c", "from hkos.home import Home; print(Home.find().workspaces)")
        assert where.stdout.startswith(str(root.folder))
        root.cli("tools")
        assert {path.lstat().st_uid for path in kernel.home.rglob("*")} == {SERVICE}

        published, pid = kernel.home / "run/status.json", kernel.json("status")["pid"]
        honest = published.read_text()
        with root.start("-c", "import sys; sys.stdin.read()") as bystander:
            published.write_text(honest.replace(f'"pid":{pid},', f'"pid":{bystander.pid},'))
            done = root.run("down")
            published.write_text(honest)
            assert ("not its user's" in done.stderr, bystander.poll()) == (True, None)
        assert f"Stopped the kernel in {kernel.home}" in root.cli("down")


def test_sharing_begins_only_at_a_restart_but_the_last_user_leaves_at_once(site):
    with site.kernel(0, PRIVATE) as kernel:
        assert not list(site.base.iterdir())
        assert "reader" not in kernel.pids()
        kernel.configure(SHARED)
        assert "only a restart can change a private kernel" in kernel.run("reload").stderr
    with kernel:
        site.red.cli("ps")
        kernel.configure(PRIVATE)
        assert "only a restart makes" in kernel.run("reload").stderr
        assert "does not name you" in site.red.refused("ps")


@pytest.mark.parametrize("mode", ["hybrid", "macro", "micro"])
def test_a_user_who_is_removed_by_a_reload_has_nothing_left(site, mode, monkeypatch):
    with site.kernel(SERVICE, mode=mode) as kernel:
        key = site.blue.key("navy_clerk")
        url, headers = kernel.json("status")["url"], {"x-api-key": key}
        models = urllib.request.Request(f"{url}/v1/models", headers=headers)
        http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        http.open(models).close()
        with connect(kernel, key, monkeypatch) as task:
            task.mem_write("note", 1)
            assert task.id in site.blue.cli("ps")
            kernel.configure(TEAMS.replace(f'users = ["{BLUE}"]', f'users = ["{STRANGER}"]'))
            kernel.cli("reload")
            with pytest.raises(hkos.KernelError, match=task.id):
                task.mem_read("note")
        with pytest.raises(hkos.Denied):
            connect(kernel, key, monkeypatch)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            http.open(models)
        assert "does not let" in site.blue.refused("key", "create", "navy_clerk")
        kernel.kill("reader")
        assert "does not name you" in site.blue.refused("audit", "log")
        assert [each["state"] for each in site.stranger.json("key", "list")] == ["lapsed"]


def test_systemd_is_told_once_it_serves(site):
    kernel = site.kernel(0, SHARED)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        with address(site.top / "notify") as name:
            manager.bind(name)
        manager.settimeout(30)
        kernel.env["NOTIFY_SOCKET"] = str(site.top / "notify")
        with kernel:
            assert manager.recv(64) == b"READY=1"
            assert site.red.json("status")["serving"]
        assert manager.recv(64) == b"STOPPING=1"
