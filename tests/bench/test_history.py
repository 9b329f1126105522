from hkos.home import Home
from hkos_bench.audit import history
from hkos_userland.forensics.reader import Reader
from hkos_userland.forensics.selection import Selection


def test_the_copied_log_is_one_that_the_core_accepts_and_no_two_tasks_share_a_key(tmp_path):
    history.write(home := Home(tmp_path / "copied"), history.sample(tmp_path), 500)
    log = Reader(home)
    found, state = log.verify(payloads=True), log.state()
    assert (found.records, found.unsigned) == (500, 0)
    effects = list(log.records(Selection(kinds=("Settled",))))
    assert len(state.admission.done) == len(effects) > 30
    assert len(state.ledger.entries) >= 2 * len(effects) - 1
