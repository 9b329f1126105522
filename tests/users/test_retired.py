"""What a user of a shared host can still read once the records behind it are in the archive."""

import pytest

import hkos
from tests.users.rig import SERVICE, TEAMS, connect

KEPT = f'{TEAMS}\n[audit]\narchive = "cold"\nwitness_folders = ["far"]\n'


def test_a_user_keeps_their_own_state_and_gains_no_other(site, monkeypatch):
    with site.kernel(SERVICE, KEPT) as kernel:
        with connect(kernel, site.red.key("crimson_clerk"), monkeypatch) as other:
            other.mem_write("note", "crimson secret")
        with connect(kernel, site.blue.key("navy_clerk"), monkeypatch) as task:
            task.mem_write("note", "navy secret")
            with pytest.raises(hkos.ApprovalPending):
                task.irrev_commit("navy_pay", {"amount": 600})
            retired = kernel.json("audit", "archive")["retired"]
            then = site.blue.json("audit", "state")
            assert [each["value"] for each in then["memory"]] == ["navy secret"]
            assert "crimson" not in str(then)
            assert [each["id"] for each in site.blue.json("ps")] == [task.id]
            assert [each["args"] for each in site.blue.json("approvals")] == [{"amount": 600}]
        kernel.cli("audit", "erase", task.id, "--yes")
        found = kernel.json("audit", "verify", "--archive", "cold", "--payloads")
    assert (found["first"], found["archived"]) == (1, retired)
    assert found["payloads"]
    assert found["erased"]
    assert str(kernel.folder / "far") in found["witnesses"]
