"""Verdicts hang on what all teams spent, so only operators may have them decided again."""

import json
import socket

import msgspec

from hkos import wire
from hkos.abi.envelope import answer_type, wrap
from hkos.reader.queries.replaying import WhatIf
from hkos_policies import loader
from tests.users.rig import SERVICE, connect, scratch_site


def test_the_reader_serves_operators_and_refuses_a_teams_users(monkeypatch):
    with scratch_site() as site, site.kernel(SERVICE) as site.running:
        with connect(site.running, site.blue.key("navy_clerk"), monkeypatch) as task:
            task.mem_write("note", 1)
        (nobody := site.running.folder.parent / "nobody.toml").write_text("[agents.other]")
        nobody.chmod(0o644)
        assert "only an operator" in site.blue.refused("audit", "replay")
        assert "only an operator" in site.blue.refused("audit", "whatif", "--config", nobody)

        asked = {"config": loader.load(nobody), "selection": {}}
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(str(site.running.lobby / "reader.sock"))
            stream.sendall(wire.frame(msgspec.msgpack.encode(wrap(1, "WhatIf", asked))))
            kind, row = json.loads(stream.makefile().readline())
    assert kind == "row", row
    changes = msgspec.convert(row, answer_type(WhatIf)).changes
    assert [change.action for change in changes] == ["start", "write"]
