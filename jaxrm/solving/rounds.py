"""Runs methods on many problems side by side, and asks each model once a round for all of them."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrm.sampling.policy import Policy, Request, Sample
from jaxrm.sampling.settings import Sampling
from jaxrm.solving.checker import Checker
from jaxrm.solving.problems import Problem
from jaxrm.solving.tree import Draw, Group, Judge, Method, Node, Rate
from jaxrm.solving.verifier import Verifier


@dataclasses.dataclass(eq=False)
class Task:
    """One method at work on one problem."""

    problem: Problem
    method: Method[Any]
    question: Any = None
    result: Any = None
    draws: int = 0
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """Tokens, and what `summary` reports."""
    failures: list[str] = dataclasses.field(default_factory=list)
    """The checker's."""
    no_room: str = ""
    """Why the policy can add no token to the prompt. The task then ends without a result."""

    @property
    def has_room(self) -> bool:
        return not self.no_room

    def reply(self, reply: Any) -> None:
        if not self.has_room:
            self.question = None
            return
        try:
            self.question = self.method.send(reply)
        except StopIteration as stop:
            self.question, self.result = None, stop.value


@dataclasses.dataclass(frozen=True)
class Rounds:
    policy: Policy
    sampling: Sampling
    separator: str
    checker: Checker
    verifier: Verifier | None = None

    def run(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.reply(None)
        answerers: dict[type, Any] = {
            Draw: self._draw,
            Rate: self._rate,
            Group: self._group,
            Judge: self._judge,
        }
        while any(task.question for task in tasks):
            for kind, answer in answerers.items():
                if asking := [task for task in tasks if isinstance(task.question, kind)]:
                    for task, reply in zip(asking, answer(asking), strict=True):
                        task.reply(reply)

    def _draw(self, tasks: list[Task]) -> list[list[list[Node]]]:
        """Methods that ask the same get the same samples, which are drawn once."""
        asked: dict[tuple[bool, bool], dict[Request, list[Sample]]] = collections.defaultdict(dict)
        requests = [[self._request(task, node) for node in task.question.nodes] for task in tasks]
        for task, own in zip(tasks, requests, strict=True):
            for request in own:
                asked[task.question.whole, task.question.greedy][request] = []
        for (whole, greedy), found in asked.items():
            sampling = (
                dataclasses.replace(self.sampling, temperature=0) if greedy else self.sampling
            )
            drawn = self.policy.sample(list(found), sampling, "" if whole else self.separator)
            found |= zip(list(found), drawn, strict=True)
        replies, counted = [], set()
        for task, own in zip(tasks, requests, strict=True):
            how, broods = (task.question.whole, task.question.greedy), []
            for node, request in zip(task.question.nodes, own, strict=True):
                broods.append([self._child(task, node, sample) for sample in asked[how][request]])
                if task.has_room and (how, request) not in counted:
                    counted.add((how, request))
                    ends = [child.end for child in broods[-1] if not child.can_go_on]
                    task.counts.update(ended=len(ends), cut=ends.count("length"))
            replies.append(broods)
        return replies

    def _request(self, task: Task, node: Node) -> Request:
        problem, limit = task.problem, self.sampling.max_new_tokens - node.tokens
        task.draws += 1
        prompt = problem.continued(node.response)
        samples, draw = task.question.samples, task.draws - 1
        return Request(
            prompt,
            problem.number,
            samples,
            limit,
            draw,
            response_so_far=node.response,
            where=problem.where,
        )

    def _child(self, task: Task, parent: Node, sample: Sample) -> Node:
        text = sample.after(parent.response)
        if not parent.response:
            text = text.removeprefix(task.problem.opening.before_reply)
        child = Node(text, sample.end, parent.tokens + sample.tokens, parent, stop=sample.stop)
        if child.can_go_on and child.tokens >= self.sampling.max_new_tokens:
            child.end = "length"
        parent.children.append(child)
        if sample.no_room and not parent.response:
            task.no_room = sample.no_room
            return child
        task.counts["tokens"] += sample.tokens
        return child

    def _rate(self, tasks: list[Task]) -> list[None]:
        assert self.verifier is not None
        if items := [(task.problem, node) for task in tasks for node in task.question.nodes]:
            self.verifier.rate(items)
        return [None] * len(tasks)

    def _group(self, tasks: list[Task]) -> list[list[list[Node]]]:
        replies = []
        for task in tasks:
            found = ((n, self.checker.answer(task.problem, n)) for n in task.question.nodes)
            answers = {node: answer for node, answer in found if answer}
            keys, failures = self.checker.group(list(answers.values()))
            groups = collections.defaultdict(list)
            for node, key in zip(answers, keys, strict=True):
                groups[key].append(node)
            task.failures += failures
            task.counts["no_vote"] += not groups
            replies.append(list(groups.values()))
        return replies

    def _judge(self, tasks: list[Task]) -> list[list[bool | None]]:
        """Equal solutions are checked once."""
        solutions = {
            (task.problem.number, node.response, node.stop): (task.problem, node)
            for task in tasks
            for node in task.question.nodes
        }
        found = dict(zip(solutions, self.checker.check(list(solutions.values())), strict=True))
        replies = []
        for task in tasks:
            problem, nodes = task.problem, task.question.nodes
            own = [found[problem.number, node.response, node.stop] for node in nodes]
            task.failures += [verdict for verdict in own if isinstance(verdict, str)]
            task.counts.update(checked=own.count(False) + own.count(True), right=own.count(True))
            task.counts.update(self.checker.metadata(problem, nodes))
            replies.append([None if isinstance(verdict, str) else verdict for verdict in own])
        return replies
