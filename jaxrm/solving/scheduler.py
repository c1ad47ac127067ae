"""The scheduler runs methods on many problems, and sends each model one batch in each round."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrm.sampling.policy import Policy, Request, Sample
from jaxrm.sampling.settings import SamplingParams
from jaxrm.solving.checker import Checker
from jaxrm.solving.problems import Problem
from jaxrm.solving.tree import Check, Expand, GroupByAnswer, Method, Node, Score
from jaxrm.solving.verifier import Verifier


@dataclasses.dataclass(eq=False)
class Task:
    """A task is one method that runs on one problem."""

    problem: Problem
    method: Method[Any]
    query: Any = None
    """What the method is waiting for, or None once it has ended."""
    result: Any = None
    draws: int = 0
    """How many requests it has sent to the policy."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """The sampled tokens, and the other counts that `summary` reports."""
    failures: list[str] = dataclasses.field(default_factory=list)
    """Why each of its failed checks failed."""
    no_room: str = ""
    """Why the policy can add no token to the prompt. The task then ends without a result."""

    @property
    def has_room(self) -> bool:
        return not self.no_room

    def reply(self, reply: Any) -> None:
        """Send the method its reply, and keep its next query or its result."""
        if not self.has_room:
            self.query = None
            return
        try:
            self.query = self.method.send(reply)
        except StopIteration as stop:
            self.query, self.result = None, stop.value


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """This answers the queries of tasks with the policy, the verifier and the checker."""

    policy: Policy
    sampling: SamplingParams
    separator: str
    checker: Checker
    verifier: Verifier | None = None

    def run(self, tasks: Sequence[Task]) -> None:
        """Run the tasks until each has its result."""
        for task in tasks:
            task.reply(None)
        handlers: dict[type, Any] = {
            Expand: self._expand,
            Score: self._score,
            GroupByAnswer: self._group,
            Check: self._check,
        }
        while any(task.query for task in tasks):
            for kind, handle in handlers.items():
                if waiting := [task for task in tasks if isinstance(task.query, kind)]:
                    for task, reply in zip(waiting, handle(waiting), strict=True):
                        task.reply(reply)

    def _expand(self, tasks: list[Task]) -> list[list[list[Node]]]:
        """Sample children for the tasks' nodes. Equal requests are sampled once, and shared."""
        # Requests are batched by their mode, which is the query's `whole` and `greedy`.
        samples: dict[tuple[bool, bool], dict[Request, list[Sample]]] = collections.defaultdict(
            dict
        )
        requests = [[self._request(task, node) for node in task.query.nodes] for task in tasks]
        for task, task_requests in zip(tasks, requests, strict=True):
            for request in task_requests:
                samples[task.query.whole, task.query.greedy][request] = []
        for (whole, greedy), batch in samples.items():
            sampling = (
                dataclasses.replace(self.sampling, temperature=0) if greedy else self.sampling
            )
            drawn = self.policy.sample(list(batch), sampling, "" if whole else self.separator)
            batch.update(zip(list(batch), drawn, strict=True))
        replies, counted = [], set()
        for task, task_requests in zip(tasks, requests, strict=True):
            mode = (task.query.whole, task.query.greedy)
            reply = []
            for node, request in zip(task.query.nodes, task_requests, strict=True):
                children = [self._child(task, node, sample) for sample in samples[mode][request]]
                reply.append(children)
                if task.has_room and (mode, request) not in counted:
                    counted.add((mode, request))
                    ends = [child.end for child in children if not child.can_continue]
                    task.counts.update(ended=len(ends), cut=ends.count("length"))
            replies.append(reply)
        return replies

    def _request(self, task: Task, node: Node) -> Request:
        task.draws += 1
        return Request(
            prompt=task.problem.continued(node.response),
            record=task.problem.number,
            samples=task.query.samples,
            limit=self.sampling.max_new_tokens - node.tokens,
            draw=task.draws - 1,
            response_so_far=node.response,
            where=task.problem.where,
        )

    def _child(self, task: Task, parent: Node, sample: Sample) -> Node:
        text = sample.after(parent.response)
        if not parent.response:
            text = text.removeprefix(task.problem.open_prompt.before_reply)
        child = Node(text, sample.end, parent.tokens + sample.tokens, parent, stop=sample.stop)
        if child.can_continue and child.tokens >= self.sampling.max_new_tokens:
            child.end = "length"
        parent.children.append(child)
        if sample.no_room and not parent.response:
            task.no_room = sample.no_room
            return child
        task.counts["tokens"] += sample.tokens
        return child

    def _score(self, tasks: list[Task]) -> list[None]:
        assert self.verifier is not None
        if items := [(task.problem, node) for task in tasks for node in task.query.nodes]:
            self.verifier.rate(items)
        return [None] * len(tasks)

    def _group(self, tasks: list[Task]) -> list[list[list[Node]]]:
        replies = []
        for task in tasks:
            extracted = ((n, self.checker.answer(task.problem, n)) for n in task.query.nodes)
            answers = {node: answer for node, answer in extracted if answer}
            keys, failures = self.checker.group(list(answers.values()))
            groups = collections.defaultdict(list)
            for node, key in zip(answers, keys, strict=True):
                groups[key].append(node)
            task.failures += failures
            task.counts["no_vote"] += not groups
            replies.append(list(groups.values()))
        return replies

    def _check(self, tasks: list[Task]) -> list[list[bool | None]]:
        """Check the tasks' nodes. Equal solutions are checked once."""
        solutions = {
            (task.problem.number, node.response, node.stop): (task.problem, node)
            for task in tasks
            for node in task.query.nodes
        }
        verdict_of = dict(zip(solutions, self.checker.check(list(solutions.values())), strict=True))
        replies = []
        for task in tasks:
            problem, nodes = task.problem, task.query.nodes
            verdicts = [verdict_of[problem.number, node.response, node.stop] for node in nodes]
            task.failures += [verdict for verdict in verdicts if isinstance(verdict, str)]
            task.counts.update(
                checked=verdicts.count(False) + verdicts.count(True), right=verdicts.count(True)
            )
            task.counts.update(self.checker.answer_counts(problem, nodes))
            replies.append([None if isinstance(verdict, str) else verdict for verdict in verdicts])
        return replies
