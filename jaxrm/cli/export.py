"""The command `jaxrm export`."""

from jaxrm.cli.arguments import call_with_flags
from jaxrm.inference.exporting import export


def main(argv: list[str]) -> None:
    print(call_with_flags(export, argv, "jaxrm export"))
