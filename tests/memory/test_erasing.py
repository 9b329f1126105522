"""After `hkos memory erase`, no call, command or file gives the text back."""

import json

import pytest

import hkos
from hkos.steward.copies import Traces, words_of
from tests.keeping.rig import chat, events, readable, references, refused
from tests.kernel import MODES
from tests.memory.conftest import opened
from tests.memory.test_labels import at_mcp

OLD = 'Zoë Quillfeather lives at "9 Larkspur Row",\nand is allergic to peanuts.'
NEW = "Zoë Quillfeather has moved to Marrowgate."
KEY = "shop/shared/people/7"


def anywhere(kernel, *folders):
    """All that the commands print, the keys open, and the files hold."""
    commands = [("memory", "export", "--history"), ("audit", "state"), ("approvals",)]
    commands += [("audit", "log", "--payloads"), ("memory", "search", "moved allergic")]
    texts = [kernel.cli(*command, "--json") for command in commands]
    texts += [readable(each, references(each)) for each in (kernel.home, *folders)]
    files = (path for path in kernel.home.rglob("*") if path.is_file())
    return "".join(texts + [path.read_bytes().decode("latin-1") for path in files])


def assert_gone(kernel, *folders):
    left = anywhere(kernel, *folders)
    assert [word for word in ("Quillfeather", "Larkspur", "Marrowgate") if word in left] == []
    assert "bystander" in left
    assert kernel.json("audit", "verify", "--payloads")["ok"]


def remember(office):
    """Each version has a slot of its own, since the key is emptied between them."""
    with office.task("plain", goal="a bystander") as writer:
        writer.memory.put("shared/people/7", {"note": OLD})
        writer.memory.delete("shared/people/7")
        writer.memory.put("shared/people/7", "see the summary", summary=NEW)
        writer.memory.put("shared/people/70", "another bystander")


@pytest.mark.parametrize("mode", MODES)
def test_erasing_reaches_versions_indexes_caches_and_prompts(tmp_path, mode):
    with opened(tmp_path, mode) as office:
        remember(office)
        with office.task("strong") as quoter:
            old = quoter.memory.history("shared/people/7")[-1]
            quoter.fork().llm_infer(f"Notes: {json.dumps(json.dumps(old.value))}")
        live = office.task("weak")
        live.llm_infer(live.memory.get("shared/people/7").summary)
        with office.task("plain") as looker:
            assert looker.memory.search(NEW).pages[0].summary == NEW
            assert "Larkspur" in anywhere(office)

            told = refused(office, "memory", "erase", KEY)
            erased, _, staying = told.partition("These stay")
            assert all(name in erased for name in (KEY, quoter.id, live.id, looker.id))
            assert all(word in staying for word in ("--readers", "backups", "--yes"))
            assert looker.memory.get("shared/people/7")

        with office.task("plain") as looker:
            assert looker.memory.search("moved").pages[0] == looker.memory.get("shared/people/7")
            plan = office.json("memory", "erase", KEY, "--yes")
            assert looker.id in plan["readers_left"]
            assert (
                looker.memory.get("shared/people/7") is looker.mem_read("shared/people/7") is None
            )
            assert looker.memory.history("shared/people/7") == []
            assert looker.memory.search("moved").pages == []
            assert [page.key for page in looker.memory.list()] == ["shared/people/70"]
            assert "already" in office.cli("memory", "erase", KEY)
            looker.memory.put("shared/people/7", "someone new", if_version=0)
        with pytest.raises(hkos.Denied):
            live.memory.list()
        assert_gone(office)


def test_other_keys_and_conversations_with_a_copy_are_found(tmp_path):
    with opened(tmp_path) as office:
        remember(office)
        with office.task("strong") as copier:
            copier.memory.put("digest", copier.memory.get("shared/people/7").summary.upper())
        with office.task("strong") as second:
            second.llm_infer(second.mem_read("digest").title())
        key, url = office.key("weak"), office.url.removesuffix("/mcp")
        (got,) = at_mcp(office, key, ("memory_get", {"key": "shared/people/7"}))
        chat(url, key, got.content[0].text)
        chat(url, key, "a talkative bystander")

        assert "shop/strong/digest; see --copies" in refused(office, "memory", "erase", KEY)
        office.down()
        plan = office.json("memory", "erase", "--prefix", KEY + "0", KEY, "--copies", "--yes")
        assert plan["erasure"]["keys"] == [KEY, KEY + "0", "shop/strong/digest"]
        assert second.id in plan["erasure"]["tasks"]
        office.up()
        assert_gone(office)
        assert "a talkative bystander" in anywhere(office)


def test_contexts_lose_it_with_their_summaries_and_snapshots(tmp_path):
    with opened(tmp_path) as office:
        with office.task("plain") as writer:
            writer.memory.put("shared/people/7", f"{OLD} {NEW} " * 20)
        with office.task("strong") as compacter:
            compacter.ctx.map("who", key="shared/people/7")
            compacter.ctx.compact("who", 64, model="default")
        with office.task("strong") as copier:
            copier.ctx.map("mine", copier.mem_read("shared/people/7"))
            snapshot = copier.ctx.snapshot()
        with office.task("weak", goal="a bystander") as mapper:
            mapper.ctx.map("who", key="shared/people/7")
            plan = office.json("memory", "erase", KEY, "--yes")
            assert sorted(plan["erasure"]["tasks"]) == sorted([compacter.id, copier.id])
            assert plan["derived"]
            assert mapper.ctx.fault("who").pages == []
        with office.task("strong") as later, pytest.raises(hkos.Invalid):
            later.ctx.restore(snapshot)
        assert_gone(office)


def test_neither_an_archive_nor_a_backup_brings_it_back(tmp_path):
    with opened(tmp_path, extra='[audit]\narchive = "cold"') as office:
        remember(office)
        with office.task("plain") as task:
            for n in range(33):  # The first slot leaves the history.
                task.memory.put("shared/people/7", f"{NEW} {n}")
        office.cli("audit", "checkpoint")
        assert office.json("audit", "archive")["retired"]
        (tmp_path / "cold/keys").symlink_to(office.home / "keys")
        with office.task("strong") as quoter:
            quoter.llm_infer(quoter.mem_read("shared/people/7"))
        assert "Larkspur" in readable(tmp_path / "cold", references(tmp_path / "cold"))
        office.cli("audit", "backup", "before.tar")
        assert "retired records" in office.cli("memory", "erase", KEY, "--yes")
        assert_gone(office, tmp_path / "cold")
        with office.task("plain") as task:
            task.memory.put("shared/people/7", "someone new")
        office.cli("audit", "backup", "after.tar")

        office.down()
        assert f"Erased again: {KEY}" in office.cli("audit", "restore", "before.tar", "--yes")
        office.up()
        assert events(office.home, "Erased")[-1]["keys"] == [KEY]
        assert_gone(office, tmp_path / "cold", *office.home.glob("replaced/*"))
        with office.task("plain") as task:
            assert [page.key for page in task.memory.list()] == ["shared/people/70"]
        office.down()
        office.cli("audit", "restore", "after.tar", "--yes")
        assert "someone new" in office.cli("memory", "export")
        office.up()


def test_a_slip_of_the_hand_erases_nothing(office):
    remember(office)
    for status, arguments in (
        (2, []),
        (2, ["--prefix", ""]),
        (2, ["shop/*"]),
        (1, ["~t-1/a"]),
        (1, [KEY, "people/7"]),
    ):
        refused(office, "memory", "erase", *arguments, "--yes", status=status)
    assert "Marrowgate" in office.cli("memory", "export", "--prefix", KEY)


@pytest.mark.parametrize(
    ("payload", "found"),
    [
        (json.dumps(json.dumps({"note": OLD})), True),
        (OLD[10:].upper().replace(" ", "\n  "), True),
        ("她住在北京市朝阳区很久了", True),
        ("call 5550123", True),
        (json.dumps("a 𠮷田さん b"), True),
        ("the note says ok, and true", False),
        ("Quillfeather", False),
    ],
)
def test_a_copy_is_known_however_it_is_quoted(payload, found):
    (traces := Traces()).add({"note": [OLD, "北京市朝阳区", 5550123, "𠮷田さん", "ok", True]})
    assert traces.found_in(words_of(json.dumps({"content": payload}).encode())) is found


def test_an_approver_is_shown_no_excerpt_of_what_a_live_task_had_read(office):
    with office.task("weak") as weak:
        weak.tool_invoke("ticket")
        weak.memory.put("shared/payee", "Send it to acct-31, care of Quillfeather.")
    with office.task("strong") as strong:
        strong.memory.get("shared/payee")
        office.cli("memory", "erase", "shop/shared/payee", "--yes")
        with pytest.raises(hkos.ApprovalPending):
            strong.irrev_commit("pay", {"amount": 5, "account": "acct-31"})
        assert "Quillfeather" not in office.cli("approvals", "--json")
