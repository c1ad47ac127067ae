"""The command `jaxrm train`."""

import json
import sys

from jaxrm.cli.arguments import parse_config
from jaxrm.cli.imports import import_transformers_without_torch
from jaxrm.cli.processes import leaving_on_failure, stdout_to_stderr
from jaxrm.cli.progress import progress_display


def main(argv: list[str]) -> None:
    config = parse_config(argv, "jaxrm train")
    import_transformers_without_torch()
    from jaxrm.checkpoints.saver import without_orbax_tracebacks
    from jaxrm.parallel import hosts
    from jaxrm.training.run import train

    with (
        leaving_on_failure(),
        stdout_to_stderr(),
        without_orbax_tracebacks(),
        progress_display() as display,
    ):
        summary = train(config, display)
    if hosts.is_primary():
        print(json.dumps(summary))
    if not summary["finished"]:
        sys.exit(128 + summary["signal"])
