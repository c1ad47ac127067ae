"""A policy and a verifier that say what a test tells them to."""

import collections
import itertools

from jaxrm.sampling.policy import Sample
from jaxrm.sampling.stops import Stops
from jaxrm.solving import commands
from jaxrm.solving.settings import LabelParams, SearchParams
from jaxrm.solving.verifier import Verifier

PROBLEM = {"question": "Q?", "answer": "7"}
VALUE_MODEL = {
    "outputs": ["score"],
    "score_spec": {"read_at": "tokens", "scale": "value"},
    "step_separator": None,
    "terminator": "",
}


class Policy:
    """`script` has, for what was written so far, what follows it in turn. A word is a token.

    A text that ends with a line break is a step, and one that ends with `...` was cut. None
    stands for a text that has no room in the context.
    """

    name, tokenization, devices = "scripted", None, 1

    def __init__(self, script):
        self._script, self._turns, self.asked = script, {}, []

    def identity(self):
        return {}

    def sample(self, requests, sampling, separator="", logprobs=False):
        self.asked.append([(_so_far(request), request.samples) for request in requests])
        return [
            [self._next(request, sampling) for _ in range(request.samples)] for request in requests
        ]

    def _next(self, request, sampling):
        turns = itertools.cycle(self._script[_so_far(request)])
        text = next(self._turns.setdefault((request.record, _so_far(request)), turns))
        if text is None:
            return Sample("", "length", 0, no_room="full")
        finder = Stops(sampling.stop).finder(request)
        if finder.read(text):
            return Sample(finder.text, "stop", len(finder.text.split()), stop=finder.stop)
        end = "step" if text.endswith("\n") else "length" if text.endswith("...") else "stop"
        return Sample(text, end, len(text.split()))


def _so_far(request):
    return request.prompt.text.partition("?\n")[2]


Found = collections.namedtuple("Found", "line asked rated")


def search(script, scores, about=(), record=PROBLEM, check="", **options):
    """A text has the score of its last line. `rated` has the records of each round."""
    policy, settings, rated = Policy(script), SearchParams(**options), []

    def score(attempts, reduce):
        rated.append(records := [attempt.record() for attempt in attempts])
        texts = (record.get("response") or record["unfinished"][0] for record in records)
        return [{"score": scores[text.splitlines()[-1]]} for text in texts]

    verifier = Verifier("scripted", VALUE_MODEL | dict(about), score, settings)
    (done,) = commands.search(policy, verifier, [record], settings, check)
    return Found(done.lines[0], policy.asked, rated)


def label(script, records=(PROBLEM,), check="", **options):
    policy = Policy(script)
    done = commands.label(policy, list(records), LabelParams(**options), check)
    return Found([line for problem in done for line in problem.lines], policy.asked, None)


def verdicts(responses, record=PROBLEM, **options):
    (line,) = label({"": responses}, [record], samples=len(responses), **options).line
    return [output["label"] for output in line["outputs"]]
