"""Pick the command, and turn failures into one message and an exit status."""

import contextlib
import difflib
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Sequence

from jaxrm.cli import console, imports
from jaxrm.errors import RunError, UserError

COMMANDS = {
    "train": "train a model, or resume its run",
    "plan": "say what each device would hold, and which meshes fit",
    "doctor": "check that this machine or cluster can train",
    "inspect": "show the data as the model will see it",
    "score": "print a score for each record",
    "eval": "print a model's metrics on labelled records",
    "export": "write a run's model as a Hugging Face folder",
    "reshard": "rewrite a run or a checkpoint for another mesh",
    "serve": "serve rewards over HTTP",
    "generate": "continue prompts",
    "label": "make training records from a model's own solutions",
    "search": "solve problems with a model that a verifier guides",
    "report": "write runs' curves and mistakes as one HTML page",
}
_SHARING = {"score": "scoring", "serve": "scoring"}
_SHARING |= {"generate": "sampling", "label": "sampling", "search": "sampling"}
"""These commands are functions in a shared module. Any other is the `main` of its own."""
USAGE = "usage: jaxrm COMMAND [--help] ...\n\n" + "\n".join(
    f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()
)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Exit with 2 for a user's mistake, 1 for a failure, and 128 + N on signal N."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    console.option_names.clear()
    try:
        with _flushing(), console.logging_to_stderr():
            _run(command, arguments)
    except (UserError, RunError) as error:
        console.print_error(str(error))
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As under `| head`.
        sys.exit(141)
    except OSError as error:
        console.print_error(str(error))
        sys.exit(1)


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """Flush stdout on leaving, so that a result which can't be written fails the command."""
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError as error:
            # Or Python would complain again, when it flushes at its exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise OSError(error.errno, error.strerror, "standard output") from None


def _run(command: str, arguments: list[str]) -> None:
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "--version":
        print(importlib.metadata.version("jaxrm"))
    elif command in COMMANDS:
        imports.collect_garbage_less_often()
        module = importlib.import_module(f"jaxrm.cli.{_SHARING.get(command, command)}")
        getattr(module, command if command in _SHARING else "main")(arguments)
    elif close := difflib.get_close_matches(command, COMMANDS, n=1):
        raise UserError(f"There is no command {command!r}. Did you mean {close[0]!r}?")
    else:
        raise UserError(f"Name a command.\n\n{USAGE}")
