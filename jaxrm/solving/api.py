"""Label and search, from Python."""

from pathlib import Path
from typing import Any

from jaxrm.inference.scorer import Scorer
from jaxrm.sampling.generator import Generator
from jaxrm.solving import commands
from jaxrm.solving.checker import CheckChoice
from jaxrm.solving.settings import Labelling, Searching
from jaxrm.solving.verifier import open_verifier


def label(
    policy: str | Path | Generator, records: Any, *, check: CheckChoice = "", **options: Any
) -> list[dict[str, Any]]:
    """The records that `jaxrm label` prints. `options` are its flags, as in `method="bisect"`.

    A `Generator` says how the policy is loaded. `check` may be a function of a record and a
    response.
    """
    settings = Labelling.of(options)
    done = commands.label(_generator(policy)._policy, records, settings, check)
    return [line for problem in done for line in problem.lines]


def search(
    policy: str | Path | Generator,
    verifier: str | Path | Scorer,
    records: Any,
    *,
    check: CheckChoice = "",
    **options: Any,
) -> list[dict[str, Any]]:
    """The lines that `jaxrm search` prints. `method` and `samples` may be lists.

    A `Scorer` says how the verifier is loaded. All else is as in `label`.
    """
    settings = Searching.of(options)
    opened = open_verifier(verifier._engine if isinstance(verifier, Scorer) else verifier, settings)
    done = commands.search(_generator(policy)._policy, opened, records, settings, check)
    return [line for problem in done for line in problem.lines]


def _generator(policy: str | Path | Generator) -> Generator:
    return policy if isinstance(policy, Generator) else Generator(policy)
