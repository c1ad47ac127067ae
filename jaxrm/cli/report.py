"""The command `jaxrm report`."""

from jaxrm.cli.arguments import call_with_flags
from jaxrm.reporting.api import report


def main(argv: list[str]) -> None:
    print(call_with_flags(report, argv, "jaxrm report"))
