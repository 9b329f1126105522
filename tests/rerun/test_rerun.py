"""Real programs are recorded by a real kernel, and rerun as they were, or changed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hkos.abi.records import Invoked
from hkos_sandbox.tiers import Tier
from tests.kernel import eventually
from tests.sandbox.rig import Host

SDK, HTTP = "sdk_agent.py", "http_agent.py"


def traces(site):
    """All that a rerun could leave behind."""
    files = [*site.home.glob("audit/*.log"), *site.home.glob("payloads/*")]
    return len(site.model.requests), site.paid(), {path: path.read_bytes() for path in files}


def assert_same(done, printed):
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    *lines, verdict = done.stdout.splitlines(keepends=True)
    assert "".join(lines) == printed
    assert verdict.startswith("No divergence")


@pytest.fixture(scope="module")
def refund(site):
    return site.record(SDK, "refund")[0]


def test_every_call_of_the_sdk_is_answered_as_it_was_and_nothing_happens(site):
    task, printed = site.record(SDK, "everything")
    for told in ("InDoubt", "ApprovalPending", "Conflict", "not applied", "another task"):
        assert told in printed
    before = traces(site)
    assert_same(site.rerun(task, SDK, "everything"), printed)
    assert traces(site) == before


def test_every_http_door_serves_a_task_that_had_a_key(site):
    task, printed = site.record(HTTP, key=site.key("keyed"))
    assert printed.count("HKOS refused the call to wire") == 18
    before = len(site.model.requests), site.paid()
    assert_same(site.rerun(task, HTTP), printed)
    assert (len(site.model.requests), site.paid()) == before

    found = site.found(task, HTTP, "changed")["divergence"]
    assert (found["kind"], found["step"]) == ("differs", 26)
    assert [line.split(": ")[1] for line in found["diff"]] == ['"Go on."', '"Thanks."']


@pytest.mark.parametrize(
    ("change", "kind", "step", "came"),
    [
        ("amount", "differs", 5, "refund"),
        ("swap", "early", 2, "default/clerk/note"),
        ("stop", "stopped", 5, None),
        ("more", "longer", None, "refund"),
    ],
)
def test_a_changed_program_is_caught_at_its_step(site, refund, change, kind, step, came):
    found = site.found(refund, SDK, "refund", change)["divergence"]
    assert (found["kind"], found["step"]) == (kind, step)
    assert (found["came"] and found["came"]["name"]) == came


def test_the_report_has_the_lines_that_differ_as_text(site, refund):
    done = site.rerun(refund, SDK, "refund", "prompt")
    assert done.returncode == 1
    headline, *lines = done.stdout.splitlines()[-5:]
    assert headline.startswith("The program diverged at step 4 of 5")
    assert lines == [
        "  recorded  model default with 2 messages",
        "  came      model default with 2 messages",
        r'  - prompt[0].content: "Be brief.\n"',
        r'  + prompt[0].content: "Be kind\u001b[2J.\n"',
    ]


def test_concurrent_calls_may_come_in_any_order_and_end_in_the_old_one(site):
    task, printed = site.record(SDK, "together")
    assert_same(site.rerun(task, SDK, "together", "reverse"), printed)


def test_an_sdk_program_that_had_a_key_gets_its_own_task_back(site):
    task, printed = site.record(SDK, "refund", "goal", key=site.key("keyed"))
    assert_same(site.rerun(task, SDK, "refund", "goal"), printed)


def test_a_conversation_and_its_calls_at_mcp_are_rerun_together(site):
    began_ns = time.time_ns()
    conversation, printed = site.record("bare_agent.py", key=site.key("keyed"))
    (at_mcp,) = site.tasks_since(began_ns, Invoked)
    assert site.found(conversation, "bare_agent.py")["divergence"]["came"]["name"] == "lookup"
    assert_same(site.rerun(f"{conversation},{at_mcp}", "bare_agent.py"), printed)


def test_a_program_that_waited_for_approval_gets_it_again(site):
    with ThreadPoolExecutor() as threads:
        recording = threads.submit(site.record, SDK, "patient")
        (hold,) = eventually(
            lambda: [h for h in site.json("approvals") if h["args"] == {"amount": 700}]
        )
        site.cli("approve", hold["id"])
        task, printed = recording.result()
    assert_same(site.rerun(task, SDK, "patient"), printed)


def test_a_bundle_serves_with_no_state_and_grants_nothing(site, tmp_path):
    site.record(SDK, "everything")  # The next task finds its calls held already.
    task, printed = site.record(SDK, "everything")
    site.cli("audit", "export", task, "--out", bundle := tmp_path / "incident.bundle")
    elsewhere = {"options": ("--bundle", bundle), "env": {"HKOS_HOME": str(tmp_path / "none")}}
    assert_same(site.rerun(task, SDK, "everything", **elsewhere), printed)
    assert not (tmp_path / "none").exists()
    peek = "import os; print(os.path.exists('../shelf/book.txt'))"
    assert site.rerun(task, "-c", peek).stdout.startswith("True")
    assert site.rerun(task, "-c", peek, **elsewhere).stdout.startswith("False")


def test_it_works_with_the_kernel_down_and_reports_erased_steps(site):
    (kept, printed), (erased, _) = (site.record(SDK, "refund") for _ in range(2))
    site.cli("audit", "erase", erased, "--yes")
    site.down()
    try:
        assert_same(site.rerun(kept, SDK, "refund"), printed)
        report = site.found(erased, SDK, "refund")
    finally:
        site.up()
    # Steps 2 and 3 are on memory, whose values have keys of their own.
    assert (report["divergence"]["kind"], report["erased"]) == ("erased", [1, 4, 5])


def test_no_change_to_a_file_is_kept(site):
    task, printed = site.record(SDK, "scribble")
    assert printed == "x\nx\na book\n"
    waiting = site.json("workspace", "list")
    assert_same(site.rerun(task, SDK, "scribble"), "x\nxx\na book\n")
    assert (site.folder / "outbox" / "letter.txt").read_text() == "x"
    assert not (site.folder / "project" / "draft.txt").exists()
    assert site.json("workspace", "list") == waiting


def test_no_host_is_reached(site):
    fetch = f"import urllib.request as r; print(r.urlopen('{site.model.url}/models').status)"
    task, printed = site.record("-c", fetch)
    assert printed == "200\n"
    before = len(site.model.gets)
    done = site.rerun(task, "-c", fetch)
    assert "HTTP Error 403" in done.stderr
    assert "what passed is not in the log" in done.stdout
    assert len(site.model.gets) == before


def test_a_host_that_the_task_never_asked_for_is_a_divergence(site, refund):
    fetch = "import urllib.request as r; r.urlopen('http://shop.invalid/')"
    came = site.found(refund, "-c", fetch)["divergence"]["came"]
    assert came == {"kind": "connect", "name": "shop.invalid:80"}


def test_an_sdk_program_is_rerun_where_there_are_no_namespaces(site, refund):
    Host(os.geteuid() == 0, Tier.NO_NAMESPACES).require()
    report = site.found(refund, SDK, "refund", env={"HKOS_SANDBOX_TIER": "no-namespaces"})
    assert (report["answered"], report["divergence"]) == (5, None)


def test_bad_input_gets_a_sentence(site, refund):
    unknown = site.rerun("t-0", SDK, "refund")
    assert (unknown.returncode, "no record of a task" in unknown.stderr) == (1, True)
    lost = site.start("-m", "hkos", "audit", "replay", refund, "--", "no-such-program")
    assert (lost.returncode, "no-such-program" in lost.stderr) == (2, True)
