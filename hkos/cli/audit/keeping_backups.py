"""`hkos audit backup`, `restore` and `reconcile`."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from hkos import lobby, operator
from hkos.abi.errors import Invalid
from hkos.abi.records import Reconciled
from hkos.cli import configuration
from hkos.cli.audit.keeping import as_owner, confirm, keeping, some
from hkos.cli.new_file import created
from hkos.cli.output import clock, inert, print_json
from hkos.home import Home
from hkos.steward import backup as backups
from hkos.steward import orders, restoration
from hkos.supervisor import upkeep
from hkos.supervisor.run import make_private
from hkos_tcb import disk
from hkos_tcb.chain import Corrupt


def backup(options: Namespace) -> None:
    target: Path = options.file.absolute()
    if target.parent.resolve().is_relative_to(Home.find().root.resolve()):
        raise Invalid("a backup in the state folder would be lost with it; name another place")
    with created(target) as file, keeping("back it up") as home:
        manifest = backups.write(home, file)
    disk.sync(target.parent)
    if options.json:
        print_json({"file": str(target), "records": manifest.records, "holds_keys": True})
        return
    print(inert(f"Wrote {manifest.records} records to {target}."))
    print("It holds the keys: whoever reads it can open every payload, and sign as this kernel.")
    print("Keep it where no agent can read it. A later erasure does not reach into it.")


def restore(options: Namespace) -> None:
    home = operator.inside(lobby.own(), "restore a backup there")
    configured = configuration.find(options.config)[0].audit.witness_folders
    with options.file.open("rb") as file:
        make_private(home)
        try:
            with as_owner(home), restoration.prepared(home, file, configured) as plan:
                risky = plan.occupied or plan.ahead or plan.untouched or plan.damage
                confirm(options, _consequences(plan), "Restore?" if risky else "")
                aside = plan.carry_out()
        except Corrupt as error:
            raise Invalid(f"the backup does not verify, and nothing is changed: {error}") from None
    if options.json:
        found = {"records": plan.state.chain.length, "lacks": plan.lacks, "since": plan.since}
        moved = {"witnesses": plan.ahead, "replaced": aside and str(aside)}
        print_json(found | moved)
        return
    print("Restored. Once the kernel is up, every effect is held for approval.")
    if aside:
        print(inert(f"To read the earlier log: HKOS_HOME={shlex.quote(str(aside))} hkos audit log"))
    print(f"Next, {upkeep.RECONCILE}.")


def reconcile(_: Namespace) -> None:
    with keeping("reconcile it") as home:
        if restored := orders.present(home).admission.restored:
            orders.declare(home, Reconciled())
        (home.root / upkeep.RESTORED).unlink(missing_ok=True)
    if restored:
        print("Reconciled. Effects no longer wait on account of the restore.")
    else:
        print("There is no restore to reconcile.")


def _consequences(plan: restoration.Restoration) -> Iterator[str]:
    since, records = plan.since, plan.state.chain.length
    yield f"The backup's log verifies: {records} records, as of {clock(plan.manifest.at_ns)}."
    if plan.damage:
        yield f"  Some payloads are damaged. The first: {plan.damage}."
    if plan.occupied:
        yield f"  What is in {plan.home.root} moves to a folder under replaced/ there."
    if plan.lacks:
        yield f"  At least {plan.lacks} later records are not in it, nor what they spent or did."
    for each in plan.ahead:
        yield (
            f"  The witness {each.folder} saw {each.length} records. It starts anew, and keeps"
            " what it saw in a folder before-restore-TIME."
        )
    for each in plan.untouched:
        why = each.trouble or f"it saw {each.length} records, and is not this kernel's to change"
        yield f"  The witness {each.folder} is left as it is, and may refuse this log: {why}."
    if since.erased:
        names = some(since.erased.keys + since.erased.tasks)
        yield f"  Erased again: {names or f'{len(since.erased.slots)} keys'}."
    if since.revoked:
        yield f"  Revoked again: {some(since.revoked)}."
    if since.rotated:
        yield "  It brings back a signing key that was replaced; run hkos audit rotate."
    yield (
        f"  {'Any other' if since.known else 'No later log is here, so any'} erasure or revocation"
        " made since is undone: check hkos key list, and repeat it."
    )
