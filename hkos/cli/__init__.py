"""The command line. Each command's module is imported only when it runs."""

import os
import sys
from importlib import import_module
from typing import NoReturn

from hkos.abi.errors import KernelError
from hkos.cli.output import complain
from hkos.cli.parser import build
from hkos_policies.problems import ConfigError


def main() -> NoReturn:
    """Exits with 0 when done, 1 when refused or a check failed, 2 on bad usage or configuration."""
    options = build().parse_args()
    module, function = options.run.split(":")
    try:
        status = getattr(import_module(f"hkos.cli.{module}"), function)(options) or 0
        sys.stdout.flush()
    except ConfigError as error:
        status = complain(error, 2)
    except BrokenPipeError:
        os._exit(0)  # Whoever was reading, such as `head`, has all that it wants.
    except (KernelError, OSError) as error:
        status = complain(error, 1)
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
