"""The manual's pages, the blocks of code in them, and the programs that a shell block calls."""

import re
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
ALL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SHELLS = ("sh", "bash", "shell", "zsh")

_BLOCK = re.compile(
    r"^[ >]*(?P<fence>```+|~~~+) *(?P<language>\w*)[^\n]*\n(?P<fenced>.*?)^[ >]*(?P=fence)[^\n]*\n?"
    r"|(?<=\n\n)(?P<indented>(?:(?:    |\t)[^\n]*\n)+)",
    re.DOTALL | re.MULTILINE,
)
# A call's end is no newline: Bash would flush there, and a pipeline's calls would interleave.
_RECORDER = """
set -e
command_not_found_handle() {{
    printf '%s\\0' "$@" $'\\1' >> {log}
    [ "$1" != {failing} ] || return 143
}}
cd() {{ command_not_found_handle cd "$@"; }}
.() {{ command_not_found_handle . "$@"; }}
PATH=/nowhere
"""


class Block(NamedTuple):
    language: str
    text: str
    shown: str = ""
    """The output that the page shows right below a shell block."""


def blocks_in(markdown):
    """Return every block, whatever its fence. Shown output belongs to the block above it."""
    found, end = [], 0
    for match in _BLOCK.finditer(markdown):
        block = Block(
            match["language"] or "", textwrap.dedent(match["fenced"] or match["indented"] or "")
        )
        follows = found and found[-1].language in SHELLS and not found[-1].shown
        if (
            follows
            and block.language in ("text", "json")
            and markdown[end : match.start()].isspace()
        ):
            found[-1] = found[-1]._replace(shown=block.text)
        else:
            found.append(block)
        end = match.end()
    return found


def blocks(page, language):
    return [block.text for block in blocks_in(page.read_text()) if block.language == language]


def block_with(page, words):
    (block,) = (block for block in blocks_in(page.read_text()) if words in block.text)
    return block


def calls(script, folder=None, failing="nothing"):
    """Run a script in Bash with no program on its PATH, and return the commands that it tried.

    So Bash itself reads the quotes, and `echo` writes its files. The program `failing` gives 143.
    """
    with tempfile.NamedTemporaryFile("r") as log:
        start = _RECORDER.format(log=log.name, failing=failing)
        start += "set +e\n" * (failing != "nothing")
        done = subprocess.run(
            [shutil.which("bash"), "-c", start + script],
            cwd=folder,
            capture_output=True,
            text=True,
            env={},
        )
        assert (done.returncode, done.stderr) == (0 if failing == "nothing" else 143, ""), script
        return [line.split("\0") for line in log.read().split("\0\1\0")[:-1]]
