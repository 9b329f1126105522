import pytest

from hkos.abi import records as ev
from hkos.abi.errors import Refusal
from hkos.abi.tasks import Capability, Task
from hkos_tcb.invariant import Halt
from hkos_tcb.ledger import Ledger


class Book(Ledger):
    def write(self, task, key, value):
        event = self.decide_write(f"d/{key}", None)
        self.apply(ev.Record(0, event, "", task, "a", "d", sealed={"value": [value]}))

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
