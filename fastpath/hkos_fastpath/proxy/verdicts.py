"""Where a connection may go. There is no I/O here.

A target is judged twice: as it was asked for, before any lookup, since a DNS query carries data
out by itself; and again by the addresses that it turned out to have.
"""

from collections.abc import Sequence
from ipaddress import IPv4Address, ip_network

from msgspec import Struct

from hkos.abi.errors import Denied
from hkos.abi.tasks import CONFIDENTIAL, Task
from hkos_policies.hosts import WEB_PORTS, Address, Network, parse, reserved, spell

_NAT64 = ip_network("64:ff9b::/96")


class Target(Struct, frozen=True):
    host: str | Address
    """As `hosts.normal` gives it."""
    port: int

    def __str__(self) -> str:
        return spell(self.host, self.port)


class Found(Struct, frozen=True):
    """What one lookup said. It is never made twice, so a name cannot change after its verdict."""

    addresses: Sequence[Address]
    own: Sequence[Network]
    """This host's, of which some may be public."""


class Allowance(Struct, frozen=True):
    entries: list[str]
    section: str
    kernel_port: int

    def admit(self, target: Target) -> None:
        if not self._lists(target.host, target.port):
            raise Denied(f"{target} is not a listed host; {self._advice(target.host, target.port)}")

    def usable(self, target: Target, found: Found) -> list[Address]:
        """The addresses that may be tried, in their order. Raises Denied if there are none."""
        self.admit(target)
        for address in found.addresses:
            if address.is_unspecified:
                raise Denied(f"{target.host} resolves to {address}, as a name that DNS blocks does")
            if target.port == self.kernel_port and _is_own(address, found.own):
                raise Denied(
                    f"{target} is the kernel's own listener, which the proxy never reaches;"
                    " use the addresses that hkos run puts in the environment"
                )
        local = [each for each in found.addresses if _is_local(each, found.own)]
        unlisted = [each for each in local if not self._lists(each, target.port)]
        # One listed address will do, so that `localhost` works without its IPv6 twin.
        if unlisted and unlisted == local:
            raise Denied(
                f"{target.host} resolves to {unlisted[0]}, a local or private address;"
                f" if that is meant, {self._advice(unlisted[0], target.port)}"
            )
        return [each for each in found.addresses if each not in unlisted]

    def _lists(self, host: str | Address, port: int) -> bool:
        return any(parse(entry).covers(host, port) for entry in self.entries)

    def _advice(self, host: str | Address, port: int) -> str:
        entry = spell(host, None if port in WEB_PORTS else port)
        return f'add "{entry}" to hosts under {self.section}'


def listed(task: Task) -> list[str]:
    """The entries of its allowance. Raises Denied if it may have none."""
    if CONFIDENTIAL in task.labels:
        raise Denied(f"task {task.id} has seen confidential content, so it has no network")
    return [held.resource for held in task.capabilities if held.right == "connect"]


def _is_own(address: Address, own: Sequence[Network]) -> bool:
    address = _translated(address)
    return address.is_loopback or any(address in each for each in own)


def _is_local(address: Address, own: Sequence[Network]) -> bool:
    return reserved(_translated(address)) or _is_own(address, own)


def _translated(address: Address) -> Address:
    """Where a NAT64 gateway would take it. On an IPv6-only network, most names lead through one."""
    return IPv4Address(address.packed[-4:]) if address in _NAT64 else address
