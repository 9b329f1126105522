"""`hkos init`, `policy check` and `pull`."""

import sys
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

from hkos.abi.errors import Denied, Unavailable
from hkos.cli.output import print_json
from hkos.home import Home
from hkos.supervisor import status
from hkos.supervisor.plan import local_embedder
from hkos_fastpath.context.paging.trial import check_policies
from hkos_fastpath.inference.encoder import files as encoder
from hkos_fastpath.inference.engine import models as engine
from hkos_policies import loader, policy
from hkos_policies.schema import Config

DEFAULT_PATH = Path("hkos.toml")


def find(named: Path | None) -> tuple[Config, Path | None]:
    """The file named, else ./hkos.toml, else the built-in default, which is what `init` writes."""
    if named is None and not DEFAULT_PATH.exists():
        return loader.parse(starter(), Path()), None
    return loader.load(named or DEFAULT_PATH), (named or DEFAULT_PATH).resolve()


def current(named: Path | None) -> tuple[Config, Path | None]:
    """As `find`, but the running kernel's file comes before ./hkos.toml."""
    running = status.read(Home.find())
    return find(named or (Path(running.config) if running and running.config else None))


def init(options: Namespace) -> None:
    path = options.config or DEFAULT_PATH
    try:
        with path.open("x") as file:
            file.write(starter())
    except FileExistsError:
        raise Denied(f"{path} exists, and is left as it is; name another with --config") from None
    print(f"Wrote {path}. Next: hkos up --detach, then hkos key create assistant")


def check(options: Namespace) -> None:
    path = options.file or options.config or DEFAULT_PATH
    config = loader.load(path)
    check_policies(config)
    counts = {name: len(getattr(config, name)) for name in loader.SECTIONS}
    if options.json:
        print_json({"valid": True, **counts, "warnings": policy.warnings(config)})
        return
    print(f"{path} is valid:", ", ".join(f"{name} {count}" for name, count in counts.items()))
    for warning in policy.warnings(config):
        print("warning:", warning, file=sys.stderr)


def pull(options: Namespace) -> None:
    config = find(options.config)[0]
    for model in embedded_models(config):
        if not engine.installed():
            raise Unavailable(f"the embedded engine is not installed. {engine.HOW_TO_INSTALL}")
        print(f"{model} is ready in {engine.fetch(model)}")
    if local := local_embedder(config):
        print(f"{local} is ready in {encoder.fetch(local)}")


def embedded_models(config: Config) -> list[str]:
    return [m.model or engine.DEFAULT_MODEL for m in policy.models(config).values() if not m.url]


def starter() -> str:
    return files("hkos_policies").joinpath("starter.toml").read_text()
