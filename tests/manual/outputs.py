"""What a command must print: what its page shows, and the result that it is run for."""

import itertools
import json
import math
import re
from pathlib import Path

_NUMBER = r"-?\d[\d,.:x]*(e[-+]\d+)?( ?([KMG]i)?B\b|[kKM]\b)?"
_FIGURE = re.compile(rf"(?<![\w./-])({_NUMBER}|(?<= )-(?!\S)|true|false)")


def outline(line):
    """The line without what depends on the model or the machine: figures, and sampled texts."""
    if line.startswith("{"):
        line = re.sub(r'"(\\.|[^"\\])*"(:?)', lambda text: text[0] if text[2] else "0", line)
    line = re.sub(r"(?<=\d)/(?=\d)", " / ", line)
    line = " ".join(_FIGURE.sub("#", line).split())
    line = re.sub(r"#(,? #)+", "#", line)  # A list may have any length.
    return re.sub(r"(# [a-z]+)s\b", r"\1", line)  # "1 step" is like "20 steps".


def missing_lines(shown, printed, form=outline):
    """The shown lines that were not printed, in that order. `...` stands for what is left out."""
    rest, missing = [form(line) for line in printed.splitlines()], []
    wanted = (form(line) for line in shown.splitlines() if line.strip() not in ("", "..."))
    for line, _ in itertools.groupby(wanted):  # A log or a table may have fewer rows of a kind.
        pattern = ".*".join(map(re.escape, line.split("...")))
        places = [i for i, candidate in enumerate(rest) if re.fullmatch(pattern, candidate)]
        if places:
            rest = rest[places[0] + 1 :]
        else:
            missing.append(line)
    return missing


def flag(argv, name, default=None):
    return argv[argv.index(name) + 1] if name in argv else default


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_scored(line):
    scores = [value for key, value in line.items() if key.endswith(("score", "scores"))]
    scores += [a.get("noul", a.get("confidence")) for a in line.get("answers", {}).values()]
    figures = [x for value in scores for x in (value if isinstance(value, list) else [value])]
    assert figures and all(map(math.isfinite, figures)), line


def _results(argv, out):
    """Of `label` or `search`."""
    return json_lines(Path(flag(argv, "--output")).read_text() if "--output" in argv else out)


def _train(argv, out, err):
    summary = json.loads(out)
    assert summary["finished"] and summary["step"] > 0 and not summary["skipped_steps"]
    assert Path(summary["export"], "jaxrm.json").exists()


def _score(argv, out, err):
    lines, source = json_lines(out), Path(argv[2]).read_text()
    assert len(lines) == len(json.loads(source) if source[0] == "[" else source.splitlines())
    assert "--turns" not in argv or all("turn_scores" in line for line in lines)
    for line in lines:
        assert_scored(line)


def _eval(argv, out, err):
    assert re.search(r"^count +[1-9]", out, re.M) and re.search(r"^loss +\d", out, re.M)
    if "--against" in argv:
        assert "difference" in out
    if "--records" in argv:
        losses = [line["loss"] for line in json_lines(Path(flag(argv, "--records")).read_text())]
        assert losses and losses == sorted(losses, reverse=True)
    for data, key in (("reward-bench", "rewardbench"), ("ProcessBench", "processbench")):
        assert data not in " ".join(argv) or key in out


def _report(argv, out, err):
    assert "<svg" in Path(out.strip()).read_text()


def _export(argv, out, err):
    assert any(Path(out.strip()).glob("*.safetensors"))


def _reshard(argv, out, err):
    assert any(Path(out.strip()).glob("checkpoints/*/state.json"))


def _label(argv, out, err):
    count = re.search(r"([\d,]+) records? from", err)[1]
    assert len(_results(argv, out)) == int(count.replace(",", "")) > 0


def _search(argv, out, err):
    methods = flag(argv, "--method", "best_of_n").split(",")
    budgets = map(int, flag(argv, "--samples", "16").split(","))
    wanted = set(itertools.product(methods, budgets))
    assert {(line["method"], line["samples"]) for line in _results(argv, out)} == wanted
    assert err.count(": accuracy") == len(wanted)
    if "--report" in argv:
        assert "<svg" in Path(flag(argv, "--report")).read_text()


def _generate(argv, out, err):
    (line,) = json_lines(out)
    assert len(line["texts"] if "--n" in argv else [line["text"]]) == int(flag(argv, "--n", 1))


def _inspect(argv, out, err):
    assert json.loads(out) if "--json" in argv else re.search(r"size +[1-9]\S* records", out)


def _plan(argv, out, err):
    assert "It fits" in out


def _serve(argv, out, err):
    assert "Ready on" in err


CHECKS = {
    "train": _train,
    "score": _score,
    "eval": _eval,
    "report": _report,
    "export": _export,
    "reshard": _reshard,
    "label": _label,
    "search": _search,
    "generate": _generate,
    "inspect": _inspect,
    "plan": _plan,
    "serve": _serve,
}
"""Each is called with a command's arguments, its standard output and its standard error."""
