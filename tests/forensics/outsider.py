"""A verifier written from docs/log-format.md. It imports nothing from the project."""

import json
import re
from base64 import b64decode
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

LINE = re.compile(rb'\{"seq":([1-9][0-9]*),"hash":"([0-9a-f]{64})","record":(.*)\}\n')


class Wrong(Exception):
    pass


def require(condition):
    if not condition:
        raise Wrong


def signed_by(keys, kind, length, head, signature):
    for key in keys:
        try:
            Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(
                bytes.fromhex(signature), f"hkos {kind} 1\n{length}\n{head}\n".encode()
            )
            return True
        except (InvalidSignature, ValueError):
            pass
    return False


def verify(folder, keys):
    """The numbers of the first and last records. Raises `Wrong`."""
    point = json.loads((folder / "witness" / "checkpoint.json").read_bytes())
    files, keys = sorted((folder / "audit").glob("*.log")), list(keys)
    offset = int(files[0].stem) if files else 0
    seq, head, start, seal = beginning(folder, offset) if offset else (0, bytes(32), 0, None)
    base, retired, heads, torn = seq, 0, {seq: head.hex()}, False
    later = []
    for file in files:
        require(int(file.stem) == offset)
        for line in re.findall(rb"[^\n]*\n|[^\n]+", file.read_bytes()):
            offset += len(line)
            if offset <= start:
                continue
            require(not torn)
            if torn := not line.endswith(b"\n"):
                require(not follows(line[:-1] + b"\n", seq, head))
                continue
            require(found := follows(line, seq, head))
            seq, (head, event) = seq + 1, found
            heads[seq] = head.hex()
            if event["type"] == "Rotated":
                endorsed = signed_by(keys[-1:], "key", 0, event["key"], event["endorsement"])
                keys += [event["key"]] * (endorsed and event["key"] not in keys)
                later += [event["key"]] * (seq > point["length"])
            if event["type"] == "Retired" and seq <= point["length"]:
                retired = max(retired, event["length"])
    require(heads.get(point["length"]) == point["head"])
    current = [key for key in keys if key not in later][-1:]
    require(signed_by(current, "checkpoint", point["length"], point["head"], point["signature"]))
    require(not seal or signed_by(keys, "snapshot", base, seal["head"], seal["signature"]))
    require(retired >= base)
    return base + 1, seq


def follows(line, seq, head):
    if not (parts := LINE.fullmatch(line)):
        return None
    head = sha256(head + sha256(parts[3]).digest()).digest()
    if (int(parts[1]), parts[2].decode()) == (seq + 1, head.hex()):
        return head, json.loads(parts[3])["event"]
    return None


def beginning(folder, offset):
    for file in sorted((folder / "snapshots").glob("*.snapshot")):
        line, _, state = file.read_bytes().partition(b"\n")
        seal, chain = json.loads(line), json.loads(state)["chain"]
        if chain["offset"] >= offset:
            require(sha256(state).hexdigest() == seal["head"])
            return chain["length"], b64decode(chain["head"]), chain["offset"], seal
    raise Wrong
