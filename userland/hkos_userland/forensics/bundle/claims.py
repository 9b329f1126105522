"""What a bundle that verifies does and does not prove, in words."""

from collections.abc import Iterator

from hkos_userland.forensics.bundle.checking import Proof


def proved(proof: Proof) -> Iterator[str]:
    whose = "which your public key vouches for" if proof.key_given else "which it names itself"
    yield f"Nothing in it has changed since it was signed by key {proof.signer}, {whose}."
    yield (
        f"Its {proof.records} records stand in that key's log, among records {proof.first} to"
        f" {proof.last}. The other {proof.omitted} are present as digests."
    )
    if proof.sealed:
        yield f"{proof.sealed} payloads are those that the records name."
    if proof.witnessed:
        yield f"Records up to {proof.witnessed} are as they were when your checkpoint was made."


def unproved(proof: Proof) -> Iterator[str]:
    if not proof.key_given:
        yield "Whose key that is: anybody can make one. Pass --public-key with the host's."
    rewritten = "were not rewritten before the export by someone who holds the key"
    if not proof.witnessed:
        yield f"That the records {rewritten}. Pass --checkpoint with one kept off the host."
    elif proof.witnessed < proof.last:
        yield f"That the records after {proof.witnessed} {rewritten}."
    yield "What was left of a shared budget: other tasks' spending is among the digests."
    words = ["that no record of its tasks is among the digests"]
    words += [f"{proof.copied} payloads copied without their keys"] * bool(proof.copied)
    words += [f"{proof.lost} payloads said to be erased or retired"] * bool(proof.lost)
    words += ["the state that stands for retired records"] * proof.inherited
    yield f"What rests on the exporter's signature alone: {'; '.join(words)}."
