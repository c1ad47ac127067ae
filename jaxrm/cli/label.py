"""`jaxrm label`"""

import dataclasses

import tyro

from jaxrm.cli.arguments import parse_options
from jaxrm.cli.policies import PolicyOptions
from jaxrm.cli.progress import progress_display
from jaxrm.solving import commands
from jaxrm.solving.settings import Labelling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PolicyOptions, Labelling):
    """Sample solutions, check them, and print labelled records that `jaxrm train` reads."""

    file: tyro.conf.Positional[str]
    """Problems, each with a question or a prompt, and an answer or a ground_truth. A file, a glob,
    a folder, a hub data set, or - for standard input."""


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm label")
    settings, policy = options.settings(Labelling), options.policy()
    with progress_display() as display:
        for done in commands.label(
            policy, options.file, settings, settings.check, display.problems
        ):
            if not settings.output:
                print(done.text(), end="", flush=True)
