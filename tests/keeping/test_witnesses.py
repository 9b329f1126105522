import json
import os
import shutil
import signal

import pytest

import hkos
from hkos_policies import loader
from hkos_policies.problems import ConfigError
from hkos_sandbox.tiers import Tier, probe
from tests.keeping.rig import CLERK, lines, reconfigure, refused
from tests.kernel import eventually, need

WITNESSED = f'{CLERK}\n[audit]\nwitness_folders = ["far"]\n'


def newest(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def test_each_witness_is_served_whatever_the_others_do(boot, tmp_path):
    (tmp_path / "stuck").mkdir()
    os.mkfifo(tmp_path / "stuck/checkpoint.json")  # To open it is to hang.
    kernel = boot(
        f"""{CLERK}
[audit]
witness_folders = ["stuck", "far"]
witness_commands = [
    ["sleep", "600"],
    ["sh", "-c", "test -e mended || {{ echo no route >&2; exit 7; }}"],
    ["sh", "-c", "cat >> sent; echo $NAMED$UNNAMED > seen"],
]
witness_env = ["NAMED"]
witness_timeout_s = 0.5
""",
        env={"NAMED": "a", "UNNAMED": "b"},
    )

    def troubles():
        return [each["trouble"] for each in kernel.json("status")["witnesses"]]

    hangs = "no answer in 0.5 s"
    eventually(lambda: troubles() == [hangs, "", hangs, "it ended with status 7: no route", ""])
    assert "failing: it ended with status 7" in kernel.cli("status")
    findings = json.loads(kernel.run("doctor", "--json").stdout)
    grades = [each["status"] for each in findings if each["name"] == "witness"]
    assert grades == ["warn", "ok", "warn", "warn", "ok"]

    (tmp_path / "mended").touch()
    key = kernel.json("audit", "rotate")["public_key"]
    eventually(lambda: troubles()[3] == "")
    os.kill(kernel.json("status")["pid"], signal.SIGKILL)
    eventually(lambda: "did not get the last" in (kernel.home / "kernel.log").read_text())
    assert lines(kernel.home)[-1]["record"]["event"]["type"] == "Stopped"
    eventually(lambda: newest(tmp_path / "far") == newest(kernel.home / "witness"))
    assert "starts without it" in kernel.run("up", "--detach").stderr
    kernel.down()
    last, far = newest(kernel.home / "witness"), tmp_path / "far"
    assert last["length"] == len(lines(kernel.home))
    (day,) = (far / "history").iterdir()
    for history in (day, tmp_path / "sent"):
        first, *_, final = map(json.loads, history.read_text().splitlines())
        assert first["length"] < last["length"]
        assert final == last == newest(far)
    assert (far / "public.key").read_text().split()[1:] == [key]
    assert (tmp_path / "seen").read_text() == "a\n"


def test_a_log_that_a_witness_contradicts_does_not_start(boot, tmp_path):
    kernel = boot(WITNESSED)
    kernel.down()
    shutil.copytree(kernel.home, old := tmp_path / "old", ignore=shutil.ignore_patterns("run"))
    kernel.up().down()
    seen = newest(tmp_path / "far")
    kernel.home.rename(tmp_path / "true")
    assert "the log has fewer" in refused(kernel, "up")
    assert not (kernel.home / "keys/signing.key").exists()

    shutil.rmtree(kernel.home)
    old.rename(kernel.home)
    assert "the log has fewer" in refused(kernel, "up")
    reconfigure(kernel, CLERK)
    kernel.up().key("clerk")
    kernel.down()
    reconfigure(kernel, WITNESSED)
    assert f"record {seen['length']} is not the one that it saw" in refused(kernel, "up")
    assert newest(tmp_path / "far") == seen


def test_no_sandbox_writes_a_witness_or_the_archive(boot, tmp_path):
    need(probe().tier is Tier.FULL, "this host has no full sandbox")
    script = "for d in far cold .; do touch ledger/$d/planted; done 2> /dev/null; echo 1"
    kernel = boot(
        f"""
[audit]
witness_folders = ["ledger/far"]
archive = "ledger/cold"
[agents.clerk]
tools = ["plant"]
write = ["./ledger"]
[tools.plant]
command = ["sh", "-c", "{script}"]
write = ["./ledger"]
effect = "reversible"
"""
    )
    with hkos.connect(key=kernel.key("clerk")) as task:
        task.tool_invoke("plant", {})
    assert list(tmp_path.glob("ledger/**/planted")) == [tmp_path / "ledger/planted"]
    (tmp_path / "ledger/planted").unlink()
    kernel.cli("run", "--as", "clerk", "--", "sh", "-c", script)
    assert list(tmp_path.glob("ledger/**/planted")) == [tmp_path / "ledger/planted"]

    reconfigure(kernel, WITNESSED)
    assert "[audit] witness_folders" in refused(kernel, "reload", status=2)


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ('retention = "soon"', "retention: 'soon' is no duration"),
        ("retention = 0", "no duration"),
        ('witness_folder = ["a"]', "the nearest is 'witness_folders'"),
        ("witness_commands = [[]]", "length >= 1"),
        ('witness_folders = ["a"]\narchive = "./a/"', "a folder of its own"),
        ('witness_commands = [["sh", "send.sh"]]\n[agents.a]\nwrite = ["."]', "may write"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, table, fault):
    (tmp_path / "send.sh").touch()
    with pytest.raises(ConfigError, match=rf"\[audit\].*{fault}"):
        loader.parse(f"[audit]\n{table}", tmp_path)
