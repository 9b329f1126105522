import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

from hkos.abi.errors import Invalid
from hkos.abi.records import HotEvent
from hkos.cli.new_file import created
from hkos_userland.forensics import report
from hkos_userland.forensics.bundle import opened
from hkos_userland.forensics.selection import ALL
from hkos_userland.forensics.view import View
from hkos_userland.forensics.viewer import OWNER, Viewer


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def html(incident):
    incident.cli("audit", "export", incident.refund, "--out", "refund.html")
    return (incident.folder / "refund.html").read_text()


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_json_lines_are_the_logs_rows_and_take_its_filters(incident):
    text = incident.cli("audit", "export", "--payloads")
    assert rows(text) == incident.log
    assert text.replace("\n", "").isprintable()
    paid = rows(incident.cli("audit", "export", incident.task, "--tool", "refund"))
    assert [each["seq"] for each in paid] == [incident.refund]
    assert "payloads" not in paid[0]


def test_json_and_a_dash_mean_what_they_do_elsewhere(incident):
    assert len(rows(incident.cli("audit", "export", "--json", "--out", "-"))) == len(incident.log)


def test_a_part_of_a_prompt_names_an_incident(incident):
    reply = [each["seq"] for each in incident.log if each["event"]["type"] == "Inferred"][-1]
    tasks = {each["task"] for each in rows(incident.cli("audit", "export", f"{reply}:2"))}
    assert {incident.writer, incident.task} <= tasks
    assert "no prompt with a part 9" in incident.run("audit", "export", f"{reply}:9").stderr


def test_the_report_runs_nothing_and_fetches_nothing(html):
    page, style = Page(html), re.search(r"<style>(.*?)</style>", html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    (policy,) = (its["content"] for _, its in page.tags if "http-equiv" in its)
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    for _, attributes in page.tags:
        assert attributes.get("href", "#").startswith("#")
        assert not any(name.startswith(("on", "src", "style")) for name in attributes)


def test_the_report_shows_agents_text_as_text(html):
    text = Page(html).text
    assert r'<script>alert(1)</script><img src=x onerror="alert(1)">\x1b[2J\u202eevil\x9b' in text
    assert text.replace("\n", "").isprintable()


def test_the_report_sums_up_and_traces_the_refund_to_the_ticket(html):
    text = " ".join(Page(html).text.split())
    assert "3 effects 702 risk charged 1 held 1 refused" in text
    assert re.search(
        "account = acct-666.*from write to .*shared/order.*from result of ticket", text
    )
    assert "The log verifies" in text


def test_the_report_of_a_record_leaves_out_those_who_had_no_part_in_it(html):
    # The task that took the checkpoint had a part.
    planted = {"planted-in-an-earlier-goal", "planted-in-an-undone-write"}
    assert set(re.findall("planted-[a-z-]+", html)) == planted


def test_a_report_is_made_from_a_bundle_alone(incident, elsewhere):
    command = "audit", "export", incident.refund, "--format", "html", "--bundle", incident.bundle
    text = Page(elsewhere.cli(*command)).text
    assert "The bundle verifies" in text
    assert "account = acct-666" in text


def test_a_report_counts_a_record_that_was_sent_again_once(incident, monkeypatch):
    with opened(incident.bundle) as bundle:
        view = View(bundle, OWNER)
        counts, records = report.gather(view, [], ALL).counts, [*view.records()]
        again = [each for each in records if isinstance(each[1].event, HotEvent)]
        monkeypatch.setattr(view, "records", lambda _: records + again)
        assert counts["tokens"]
        assert report.gather(view, [], ALL).counts == counts


def test_a_report_past_its_limit_is_refused(incident, monkeypatch):
    monkeypatch.setattr(report, "MAX_RECORDS", 3)
    with opened(incident.bundle) as bundle, pytest.raises(Invalid, match="add a filter"):
        report.gather(View(bundle, OWNER), [], ALL)


def test_another_domains_user_gets_a_report_of_nothing_here(incident):
    with opened(incident.bundle) as bundle:
        facts = report.gather(View(bundle, Viewer(False, ["rivals"])), [str(incident.refund)], ALL)
    assert not facts.graphs
    assert not any(row.record.task or row.payloads for row in facts.rows)


def spellings(secret):
    """Its bytes, in hex, and in base64 at each alignment."""
    yield from (secret, secret.hex().encode())
    for skipped in range(3):
        yield base64.b64encode(secret[skipped:])[:-4]


def test_no_secret_is_in_any_export(incident):
    keys = incident.home / "keys"
    store = b"".join(path.read_bytes() for path in sorted(keys.glob("*.keys")))
    started = next(each for each in incident.log if each.get("task") == incident.task)
    own = started["event"]["task"]["slot"]
    halves = {at: store[at : at + 32] for at in range(0, len(store), 32)}
    files = [path.read_bytes() for path in keys.iterdir() if path.suffix != ".keys"]
    assert len(files) >= 3, "the signing key, the digest key and the cache's secret"
    secrets = [*files, incident.first_signer, *(key.encode() for key in incident.keys.values())]
    secrets += [half for at, half in halves.items() if at // 64 != own]
    secrets.append(b"planted-")

    bundle = incident.bundle.read_bytes()
    assert any(each in bundle for each in spellings(halves[own * 64])), "the search is blind"
    with opened(incident.bundle) as source:
        inside = [source.payloads(record) for _, record in source.records()]
    exports = {
        "bundle": bundle,
        "what the bundle opens": json.dumps(inside).encode(),
        "report": incident.cli("audit", "export", incident.task, "--format", "html").encode(),
        "log's lines": incident.cli("audit", "export").encode(),
        "task's lines": incident.cli("audit", "export", incident.task, "--payloads").encode(),
    }
    for name, data in exports.items():
        found = [secret for secret in secrets if any(s in data for s in spellings(secret))]
        assert not found, name


@pytest.mark.parametrize(
    ("arguments", "status", "why"),
    [
        ("--out x.txt", 2, "give --format"),
        ("--out x.bundle", 2, "needs the incident's"),
        ("9 --agent payer --out x.bundle", 2, "takes no filter"),
        ("t-nobody --out x.bundle", 1, "no record, call or task"),
        ("1 --out x.html", 1, "is no task's"),
        ("--out nowhere/x.jsonl", 1, "not a folder"),
        ("--format jsonl --out shop.py", 1, "exists already"),
    ],
)
def test_a_bad_request_writes_nothing(incident, arguments, status, why):
    before = {path: path.stat().st_size for path in incident.folder.iterdir()}
    done = incident.run("audit", "export", *arguments.split())
    assert (done.returncode, why in done.stderr) == (status, True), done.stderr
    assert {path: path.stat().st_size for path in incident.folder.iterdir()} == before


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "x.jsonl"
    with pytest.raises(Invalid, match="exists already"), created(path):
        path.write_text("another's")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["another's"]
