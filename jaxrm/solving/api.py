"""These are `jaxrm label` and `jaxrm search` as Python functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrm.inference.lines import Reduce
from jaxrm.inference.scorer import Scorer
from jaxrm.sampling.generator import Generator
from jaxrm.solving import commands
from jaxrm.solving.checker import CheckChoice
from jaxrm.solving.settings import LabelMethod, LabelParams, SearchParams
from jaxrm.solving.verifier import open_verifier


def label(
    policy: str | Path | Generator,
    records: Any,
    *,
    method: LabelMethod = "outcome",
    samples: int = 8,
    rollouts: int = 8,
    hard: bool = False,
    width: int = 2,
    only_right: bool = False,
    max_new_tokens: int = 512,
    temperature: float = 0.8,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    batch_size: int | None = None,
    columns: str = "",
    skip_long_prompts: bool = False,
    step_separator: str | None = None,
    check: CheckChoice = "",
    check_timeout: float = 10,
    answer_pattern: str = "",
    output: str | Path = "",
    keep_old_lines: bool = False,
) -> list[dict[str, Any]]:
    r"""Sample solutions to problems, check them, and return records that a verifier can train on.

    Args:
        policy: A causal LM's folder or hub id, a completions server's URL, or a `Generator`, with
            which you choose how the model is loaded.
        records: The problems, each with a question or a prompt, and an answer or a ground_truth.
            Give a list of dicts, a file, a glob, a folder or a hub data set.
        method: "outcome" labels whole solutions. "rollouts" (Math-Shepherd), "bisect" (OmegaPRM)
            and "rest_mcts" (ReST-MCTS) label steps.
        samples: How many solutions are sampled for each problem. The methods that label steps use a
            record's own solutions instead, if it has any.
        rollouts: For "rollouts" and "bisect", how many completions are sampled from a step.
        hard: For "rollouts", label a step right if any completion is right, instead of with the
            fraction that are.
        width: For "rest_mcts", how many next steps are sampled from each step.
        only_right: Keep only the right solutions, for example to train the policy on them.
        max_new_tokens: The most tokens in a solution or a rollout.
        temperature: The sampling temperature. 0 is greedy.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this.
        top_k: Sample only from this many of the likeliest tokens. 0 means no limit.
        stop: A text, or several, at which a sample ends. It is left out of the sample.
        seed: The random seed. Samples don't depend on the batch size or the mesh.
        batch_size: How many samples are drawn at once over all devices, or how many requests a
            server gets at once. The default is 64 for each device.
        columns: Your own names for the columns, as in "question=task,answer=gold". "document="
            ignores that column.
        skip_long_prompts: Skip a problem whose prompt fills the policy's context, instead of
            raising an error.
        step_separator: The text with which the policy ends a step. The default is the one that the
            policy trained with, or a line break.
        check: How a solution is checked: "exact", "math", "FILE.py:FUNCTION", or a function of a
            record and a response that returns a bool. The default is "exact", or "math" if some
            right answer is a formula.
        check_timeout: The seconds after which a check counts as failed.
        answer_pattern: A regular expression whose last match, or its first group, is a response's
            answer. By default the answer is in the last \boxed{} or after ####.
        output: A JSONL file that also gets the results. The same call then resumes from it.
        keep_old_lines: Add to an `output` that an older jaxrm began, although it can't be checked
            that the models are the same.

    Returns:
        The records that `jaxrm label` prints.
    """
    # `check` may be a function, which is no setting, so it is passed on by itself.
    settings = LabelParams.from_mapping(locals() | {"check": ""})
    results = commands.label(_generator(policy)._policy, records, settings, check)
    return [line for result in results for line in result.lines]


def search(
    policy: str | Path | Generator,
    verifier: str | Path | Scorer,
    records: Any,
    *,
    method: str | Sequence[str] = "best_of_n",
    samples: int | str | Sequence[int] = 16,
    width: int | None = None,
    reduce: Reduce | None = None,
    end_unfinished: bool | None = None,
    report: str = "",
    max_new_tokens: int = 512,
    temperature: float = 0.8,
    top_p: float = 1.0,
    top_k: int = 0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    batch_size: int | None = None,
    columns: str = "",
    skip_long_prompts: bool = False,
    step_separator: str | None = None,
    check: CheckChoice = "",
    check_timeout: float = 10,
    answer_pattern: str = "",
    output: str | Path = "",
    keep_old_lines: bool = False,
) -> list[dict[str, Any]]:
    r"""Solve problems with a policy, and pick among its solutions with a verifier.

    Args:
        policy: A causal LM's folder or hub id, a completions server's URL, or a `Generator`, with
            which you choose how the model is loaded.
        verifier: A scoring model's folder or hub id, the URL of a `jaxrm serve`, or a `Scorer`,
            with which you choose how the model is loaded.
        records: The problems, each with a question or a prompt. With an answer or a ground_truth,
            the picks are checked too. Give a list of dicts, a file, a glob, a folder or a hub data
            set.
        method: "best_of_n", "weighted_vote", "majority", "beam", "dvts" or "mcts", or a list of
            them. Each method runs with each budget in `samples`.
        samples: The budget, or a list of budgets. It counts whole solutions, but candidates at each
            step for "beam" and "dvts", and rounds for "mcts".
        width: How many next steps are sampled from a step that is kept. The default is 4, and 3 for
            "mcts".
        reduce: How step scores become one score: "min", "product" or "last". The default is "min"
            for a process reward model, and "last" for any other.
        end_unfinished: Whether an unfinished solution is scored with the ending of a finished one,
            such as an EOS. A search by steps needs True or False if the verifier was trained only
            at such an ending.
        report: An HTML file to write, with accuracy against tokens and a few search trees.
        max_new_tokens: The most tokens in a solution or a rollout.
        temperature: The sampling temperature. 0 is greedy.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this.
        top_k: Sample only from this many of the likeliest tokens. 0 means no limit.
        stop: A text, or several, at which a sample ends. It is left out of the sample.
        seed: The random seed. Samples don't depend on the batch size or the mesh.
        batch_size: How many samples are drawn at once over all devices, or how many requests a
            server gets at once. The default is 64 for each device.
        columns: Your own names for the columns, as in "question=task,answer=gold". "document="
            ignores that column.
        skip_long_prompts: Skip a problem whose prompt fills the policy's context, instead of
            raising an error.
        step_separator: The text with which the policy ends a step. The default is the one that the
            verifier trained with, or a line break.
        check: How a solution is checked: "exact", "math", "FILE.py:FUNCTION", or a function of a
            record and a response that returns a bool. The default is "exact", or "math" if some
            right answer is a formula.
        check_timeout: The seconds after which a check counts as failed.
        answer_pattern: A regular expression whose last match, or its first group, is a response's
            answer. By default the answer is in the last \boxed{} or after ####.
        output: A JSONL file that also gets the results. The same call then resumes from it.
        keep_old_lines: Add to an `output` that an older jaxrm began, although it can't be checked
            that the models are the same.

    Returns:
        The lines that `jaxrm search` prints: one for each problem, method and budget.
    """
    settings = SearchParams.from_mapping(locals() | {"check": ""})
    opened = open_verifier(verifier._engine if isinstance(verifier, Scorer) else verifier, settings)
    results = commands.search(_generator(policy)._policy, opened, records, settings, check)
    return [line for result in results for line in result.lines]


def _generator(policy: str | Path | Generator) -> Generator:
    return policy if isinstance(policy, Generator) else Generator(policy)
