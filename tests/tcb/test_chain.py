import io

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from hkos_tcb.chain import GENESIS, Chain, Corrupt, check_signature, sign

KEY = Ed25519PrivateKey.generate()
NOTHING_SIGNED = sign(KEY, 0, GENESIS)


def write(*records):
    chain = Chain()
    lines = [chain.extend(record) for record in records]
    return lines, sign(KEY, chain.length, chain.head)


LINES, SIGNED = write(*(b'{"n":%d}' % n for n in range(4)))
LOG = b"".join(LINES)


def verify(log, point):
    chain = Chain()
    return len(list(chain.follow(io.BytesIO(log), point))), chain.torn_bytes


def test_a_whole_log_verifies():
    assert verify(LOG, SIGNED) == verify(LOG, NOTHING_SIGNED) == (4, 0)


@pytest.mark.parametrize("point", [SIGNED, NOTHING_SIGNED])
def test_every_flipped_bit_is_detected_and_its_record_named(point):
    for at in range(len(LOG)):
        for bit in range(8):
            flipped = LOG[:at] + bytes([LOG[at] ^ 1 << bit]) + LOG[at + 1 :]
            record = LOG[:at].count(b"\n") + 1
            with pytest.raises(Corrupt, match=f"record {record} "):
                verify(flipped, point)


def test_every_cut_before_the_checkpoint_is_detected():
    for size in range(len(LOG)):
        with pytest.raises(Corrupt, match="was cut"):
            verify(LOG[:size], SIGNED)


def test_every_tear_after_the_checkpoint_is_passed_over():
    _, three = write(*(b'{"n":%d}' % n for n in range(3)))
    for size in range(len(LINES[3])):
        for zeros in (b"", bytes(512)):
            torn = LINES[3][:size] + zeros
            assert verify(b"".join(LINES[:3]) + torn, three) == (3, len(torn))


def test_dropped_swapped_and_repeated_records_are_detected():
    for order in ([0, 2, 3], [0, 2, 1, 3], [0, 1, 1, 2, 3], [1, 2, 3]):
        with pytest.raises(Corrupt, match="out of place"):
            verify(b"".join(LINES[n] for n in order), NOTHING_SIGNED)


def test_a_rewritten_chain_does_not_match_the_checkpoint():
    forged, _ = write(b"{}", b"{}", b"{}", b"{}", b"{}")
    with pytest.raises(Corrupt, match="record 4 is not the one"):
        verify(b"".join(forged), SIGNED)


def test_a_checkpoint_cannot_be_forged():
    assert check_signature([KEY.public_key().public_bytes_raw().hex()], SIGNED) == SIGNED
    by_another = sign(Ed25519PrivateKey.generate(), 4, bytes.fromhex(SIGNED.head))
    for forged in (by_another, replace(SIGNED, length=3), replace(SIGNED, signature="zz")):
        with pytest.raises(Corrupt):
            check_signature([KEY.public_key().public_bytes_raw().hex()], forged)
