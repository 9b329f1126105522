import pytest
from msgspec import json

from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.tasks import Capability, Task
from hkos_tcb.invariant import Halt
from hkos_tcb.ledger import KEPT_VERSIONS, SCAN_KEYS, Ledger


class Book(Ledger):
    def write(self, task, key, value):
        event = self.decide_write(f"d/{key}", None)
        self.apply(ev.Record(0, event, "", task, "a", "d", sealed={"value": [value]}))

    def put(self, key, value, *, at=0, expires=0, labels=None):
        """A value is a reference, so it begins with its slot. None deletes."""
        sealed = {"value": [value]} if value else {}
        event = self.decide_write(key, None, expires, at)
        self.apply(ev.Record(at, event, "", "t", "a", "d", labels or {}, sealed))
        return event.version

    def tell(self, event):
        self.apply(ev.Record(0, event))

    def past(self, key, now=0):
        found, version = [], self.version + 1
        while version := (entry := self.earlier(key, version, now)).version:
            found.append(entry.reference)
        return found

    def mark(self, task, id):
        self.apply(ev.Record(0, ev.Checkpointed(), id, task, "a", "d", sealed={"state": ["s"]}))

    def restore(self, task, id, ancestors=(), writes="d/*"):
        held = [Capability("", "write", writes)]
        event = self.decide_restore(Task(task, "a", "d", "", 0, 1, held, {}, list(ancestors)), id)
        if not isinstance(event, Refusal):
            self.apply(ev.Record(0, event, "", task, "a", "d"))
        return event

    def values(self):
        return {key[2:]: e.reference for key, e in self.entries.items() if e.reference}


def test_checkpoints_can_be_restored_in_any_order():
    book = Book()
    for step in "123":
        book.write("t", "a/step", step)
        book.write("t", f"a/only{step}", step)
        book.mark("t", step)
    for step in "13231":
        book.restore("t", step)
        made = {f"a/only{n}": n for n in "123" if n <= step}
        assert book.values() == {"a/step": step, **made}
    assert book.decide_write("d/a/only3", 0) == ev.Wrote("d/a/only3", book.version + 1)


def test_restoring_leaves_shared_keys_and_the_work_of_other_tasks():
    book = Book()
    book.mark("t", "c")
    for key in ("a/mine", "a/both", "shared/plan"):
        book.write("t", key, "t")
    for key in ("a/both", "a/theirs"):
        book.write("u", key, "u")
    book.restore("t", None)
    assert book.values() == {"a/both": "u", "a/theirs": "u", "shared/plan": "t"}


def test_restoring_gives_no_right_that_the_task_lacks():
    book = Book()
    book.mark("t", "c")
    book.write("t", "a/key", "t")
    assert book.restore("child", "c", ancestors=["t"]).code == "Invalid"
    assert book.restore("narrow", "c", writes="d/a/scratch/*").code == "Denied"
    assert book.values() == {"a/key": "t"}


def test_a_version_that_does_not_rise_stops_the_process():
    book = Book()
    book.write("t", "a/key", "t")
    with pytest.raises(Halt):
        book.apply(ev.Record(0, ev.Wrote("d/a/key", 1), sealed={"value": ["again"]}))


def test_restoring_never_goes_back_past_another_tasks_write():
    book = Book()
    book.write("t", "a/n", "first")
    book.mark("t", "c")
    for task, value in (("t", "second"), ("u", "theirs"), ("t", "last")):
        book.write(task, "a/n", value)
    book.restore("t", "c")
    assert book.values() == {"a/n": "theirs"}


def test_a_task_cannot_go_back_to_its_own_checkpoint_from_anothers():
    book = Book()
    book.mark("t", "mine")
    book.mark("u", "theirs")
    book.restore("t", "theirs")
    assert book.restore("t", "mine").code == "Invalid"


def test_a_deleted_key_is_absent_and_keeps_its_history():
    book = Book()
    first = book.put("d/a/k", "1:one")
    deletion = book.put("d/a/k", None)
    assert book.get("d/a/k").version == 0
    assert book.past("d/a/k") == [None, "1:one"]
    for stale in (first, deletion):
        assert book.decide_write("d/a/k", stale).code == "Conflict"
    assert book.decide_write("d/a/k", 0) == ev.Wrote("d/a/k", deletion + 1)


def test_history_is_bounded():
    book = Book()
    for n in range(100):
        book.put("d/a/k", f"1:{n}")
    assert book.past("d/a/k") == [f"1:{99 - n}" for n in range(KEPT_VERSIONS + 1)]


@pytest.mark.parametrize("swept", [False, True])
def test_an_expiry_takes_the_history_with_it_whether_or_not_it_was_swept(swept):
    book = Book()
    book.put("d/a/k", "1:lasting")
    book.put("d/a/k", "1:brief", expires=10)
    assert book.past("d/a/k", 9) == ["1:brief", "1:lasting"]
    if swept:
        book.put("d/a/other", "2:x", at=10)
        assert "d/a/k" not in book.entries | book.history
    assert book.get("d/a/k", 10).version == 0
    assert book.past("d/a/k", 10) == []
    assert book.decide_write("d/a/k", 0, now_ns=10).version == book.version + 1
    book.put("d/a/k", "3:anew", at=11)
    assert book.past("d/a/k", 11) == ["3:anew"]


def test_a_later_write_is_not_swept_by_an_earlier_expiry():
    book = Book()
    book.put("d/a/k", "1:brief", expires=10)
    book.put("d/a/k", "1:renewed", at=5, expires=30)
    book.put("d/a/other", "2:x", at=20)
    assert book.past("d/a/k", 20) == ["1:renewed"]


def test_a_scan_goes_on_after_its_cursor_and_sees_changes():
    book, names = Book(), [f"d/a/{n:04}" for n in range(SCAN_KEYS + 5)]
    for key in ("d/b/0", "d/a", *reversed(names)):
        book.put(key, "1:x")
    assert book.keys("d/a/", "") == names[:SCAN_KEYS]
    book.put("d/a/z", "1:x")
    book.tell(ev.Erased([1], keys=[names[-1]]))
    assert book.keys("d/a/", names[SCAN_KEYS - 1]) == [*names[SCAN_KEYS:-1], "d/a/z"]
    assert book.keys("d/a/", "d/a/z") == book.keys("d/c/", "") == []


@pytest.mark.parametrize("end", [ev.TaskEnded(["t"], ""), ev.KeyRevoked("key", ["t"])])
def test_scratch_keys_end_with_their_root(end):
    book = Book()
    for key in ("~t/a", "~t/a", "~u/a", "d/a/k"):
        book.put(key, "1:x")
    book.tell(ev.TaskEnded(["child"], ""))
    assert book.get("~t/a").reference
    book.tell(end)
    assert book.keys("", "") == ["d/a/k", "~u/a"]
    assert (book.history, list(book.scratch)) == ({}, ["u"])


def test_only_the_present_version_can_be_cleared():
    book, labels = Book(), {"untrusted": "c-1"}
    old, new = (book.put("d/a/k", "1:x", labels=labels) for _ in "12")
    book.tell(ev.Cleared("d/a/k", old))
    assert book.get("d/a/k").labels == labels
    book.tell(ev.Cleared("d/a/k", new))
    assert (book.get("d/a/k").version, book.get("d/a/k").labels) == (new, {})
    assert book.earlier("d/a/k", new, 0).labels == labels


def test_no_checkpoint_brings_back_an_erased_key():
    book = Book()
    book.put("d/a/k", "1:secret")
    book.mark("t", "c")
    book.put("d/a/k", None)
    book.tell(ev.Erased([1], keys=["d/a/k"]))
    book.restore("t", "c")
    assert b"secret" not in json.encode(book)


def test_a_value_that_came_during_an_erasure_stays_without_its_history():
    book = Book()
    for value in ("1:secret", None, "2:new"):
        book.put("d/a/k", value)
    book.tell(ev.Erased([1], keys=["d/a/k"]))
    assert book.past("d/a/k") == ["2:new"]


def test_a_snapshot_carries_on_as_the_ledger_would():
    book = Book()
    for key, expires in (("d/a/k", 0), ("d/a/k", 0), ("d/a/brief", 10), ("~t/a", 0)):
        book.put(key, "1:x", expires=expires)
    book.keys("", "")
    loaded = json.decode(json.encode(book), type=Book)
    for each in (book, loaded):
        each.put("d/a/late", "1:y", at=10)
        each.tell(ev.TaskEnded(["t"], ""))
        assert each.keys("", "") == ["d/a/k", "d/a/late"]
    assert loaded == book
