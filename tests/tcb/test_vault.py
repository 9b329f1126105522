import pytest

from hkos.home import Home
from hkos_tcb import disk
from hkos_tcb.chain import Corrupt
from hkos_tcb.vault import Vault


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path)
    home.keys.mkdir()
    home.payloads.mkdir()
    return home


def seal(vault, slot, plain):
    return vault.seal(slot, {"part": [plain]})["part"][0]


def flush(vault):
    for stream, data in vault.take():
        stream.append(data)


def test_a_payload_is_stored_once_under_one_key_and_unlinkably_under_two(home):
    vault = Vault(home)
    one, two = vault.slot_for(""), vault.slot_for("")
    references = [seal(vault, slot, b"hello") for slot in (one, one, two)]
    flush(vault)
    assert references[0] == references[1]
    assert references[0].split(":")[3] != references[2].split(":")[3]
    assert vault.payloads.size == 2 * (5 + 16)
    assert [Vault(home).unseal(reference) for reference in references] == [b"hello"] * 3


def test_destroying_a_key_destroys_its_payloads_and_no_others(home):
    vault = Vault(home)
    lost, kept = (seal(vault, vault.slot_for(""), b"hello") for _ in range(2))
    flush(vault)
    (keys,) = home.keys.iterdir()
    keys.write_bytes(bytes(64) + keys.read_bytes()[64:])
    assert Vault(home).unseal(kept) == b"hello"
    with pytest.raises(Corrupt):
        Vault(home).unseal(lost)


def test_payloads_and_keys_carry_on_past_torn_writes_and_segment_ends(home, monkeypatch):
    monkeypatch.setattr(disk, "SEGMENT_BYTES", 100)
    references = {}
    for n in range(10):
        vault = Vault(home)
        references[seal(vault, vault.slot_for(""), b"%d" % n * 40)] = b"%d" % n * 40
        flush(vault)
        vault.keys.append(b"torn")
        vault.payloads.append(b"torn")
    assert len(list(home.payloads.iterdir())) > 3
    assert {reference: Vault(home).unseal(reference) for reference in references} == references


def test_what_is_forgotten_is_read_back_from_disk(home, monkeypatch):
    monkeypatch.setattr("hkos_tcb.vault.REMEMBERED_KEYS", 1)
    vault = Vault(home)
    vault.slot_for("")
    first = vault.slot_for("task")
    assert vault.slot_for("task") == first
    for _ in range(6):
        vault.slot_for(f"other {vault.slots}")
        flush(vault)
    reference = seal(vault, first, b"late")
    flush(vault)
    assert Vault(home).unseal(reference) == b"late"


def test_a_long_system_prompt_is_deflated_and_still_stored_once(home):
    vault, system = Vault(home), b'"%s"' % (b"Be brief. " * 1000)
    slot = vault.slot_for("")
    first, again = (vault.seal(slot, {"prompt": [system, b'"hi"']})["prompt"] for _ in range(2))
    flush(vault)
    assert first == again
    assert vault.payloads.size < len(system) / 10
    assert list(map(Vault(home).unseal, first)) == [system, b'"hi"']
