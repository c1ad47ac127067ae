"""`jaxrm report`: what the page holds, and what a browser makes of it."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from jaxrm.config.run import IN_MEMORY
from jaxrm.json_files import read_versioned, write_versioned
from jaxrm.reporting import chart
from tests import runs
from tests.inference.references import solutions, stock_scores

SCRIPT = "<script>document.title='ran'</script>"


def report(capsys, tmp_path, *argv):
    page = tmp_path / "page.html"
    status, out, err = runs.command(capsys, "report", *argv, "--output", page, "--cpu-devices", 1)
    assert (status, out) == (0, f"{page}\n"), err
    return page.read_text()


def figure(page, title):
    return re.search(rf"<h3>{title}</h3>(.*?)</figure>", page, re.DOTALL)[1]


def copy_of(run, folder, **data):
    """Its files, with other `data` settings."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints"))
    config = read_versioned(folder / "config.json")
    write_versioned(folder / "config.json", config | {"data": config["data"] | data})
    return folder


def test_a_run_shows_its_curves_and_its_worst_mistakes_first(run, tmp_path, capsys):
    page, pairs = report(capsys, tmp_path, run), runs.pairs(20, seed=1)
    assert re.findall(r"<figure>\s*<h3>(.*?)<", page) == [
        *("Training loss", "Validation loss", "Validation accuracy", "Tokens per second"),
        *("Gradient norm", "Learning rate", "Score distribution", "Calibration"),
        "Score against length",
    ]
    points = re.search(r'points="(.*?)"', figure(page, "Training loss"))[1].split()
    heights = [float(point.split(",")[1]) for point in points]
    assert np.corrcoef(heights, runs.metrics(run))[0, 1] == pytest.approx(-1, abs=1e-4)
    assert figure(page, "Score against length").count("<circle") == 40
    chosen, rejected = (
        stock_scores(run / "export", [pair["prompt"] + pair[side] + "</s>" for pair in pairs])
        for side in ("chosen", "rejected")
    )
    worst = np.argsort(chosen - rejected)[: min((chosen < rejected).sum(), 10)]
    assert re.findall(r"Record (\d+)", page) == [str(i + 1) for i in worst] != []
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page)


def test_runs_overlay_and_one_whose_data_is_gone_says_so(run, tmp_path, capsys):
    split = copy_of(run, tmp_path / "split", valid=None, valid_fraction=0.5)
    moved = copy_of(run, tmp_path / "moved", valid=str(tmp_path / "gone.jsonl"))
    page = report(capsys, tmp_path, run, split, moved, "--max-examples", 9)
    assert set(re.findall(r"run\d", figure(page, "Training loss"))) == {"run0", "run1", "run2"}
    assert set(re.findall(r"run\d", figure(page, "Calibration"))) == {"run0", "run1"}
    assert "Scored on 9 of the 20 examples of" in page
    assert "examples held out from" in page
    assert "No records were scored. There is no file" in page
    assert "<th>data.valid_fraction</th>" in page
    assert "<th>optim.lr</th>" not in page


def test_records_that_were_in_memory_come_from_the_config(run, tmp_path, capsys):
    folder = copy_of(run, tmp_path / "run", train=IN_MEMORY, valid=IN_MEMORY)
    assert "name its config with --config" in report(capsys, tmp_path, folder)
    page = report(capsys, tmp_path, folder, "--config", "quickstart", "--max-examples", 4)
    assert "Scored on 4 of the" in page


def test_a_long_run_that_is_still_going_has_short_curves(run, tmp_path, capsys):
    going = copy_of(run, tmp_path / "going")
    (going / "summary.json").unlink()
    lines = [{"step": step, "loss": None if step == 7 else 1 / step} for step in range(1, 20_001)]
    (going / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 200')
    page = report(capsys, tmp_path, going, "--max-examples", 0)
    assert "20000, not finished" in page
    assert len(page) < 20_000


def test_steps_are_coloured_by_their_scores(run, tmp_path, capsys):
    file = runs.write_jsonl(tmp_path / "steps.jsonl", solutions(6))
    page = report(capsys, tmp_path, run, "--data", file)
    _, out, _ = runs.command(capsys, "score", run, file, "--cpu-devices", 1)
    logits = [json.loads(line)["step_scores"] for line in out.splitlines()]
    articles = re.findall(r"Record (\d+)(.*?)</article>", page, re.DOTALL)
    assert len(articles) == 6
    for number, article in articles:
        shares = [int(share) for share in re.findall(r"--right: (\d+)%", article)]
        expected = 100 / (1 + np.exp(-np.array(logits[int(number) - 1])))
        np.testing.assert_allclose(shares, expected, atol=0.51)
        wrong = solutions(6)[int(number) - 1]["label"]
        assert article.count("no label") == (0 if wrong < 0 else 2 - wrong)
        steps = re.findall(r'</i>\s*<div class="text">(.*?)\n</div>', article)
        assert steps == solutions(6)[int(number) - 1]["steps"]


@pytest.mark.parametrize("values", [[0, 0], [1e-6, 1e-6], [-3.2, 1e9], [0.1, 0.3], [0, 1e-300]])
def test_an_axis_holds_its_values(values):
    drawn = chart.chart("", "", [chart.Series(0, "line", [1, 2, 3], [*values, np.nan])])
    (first, low), (_, high) = drawn.y_ticks[0], drawn.y_ticks[-1]
    expected = first + (np.array(values) - float(low)) / (float(high) - float(low)) * (
        chart.TOP - first
    )
    np.testing.assert_allclose([y for _, y in drawn.marks[0].points], expected, atol=0.1)


def test_mistakes_are_named(run, tmp_path, capsys):
    mistakes = {
        "is not a run folder": (run / "export",),
        "a folder that exists": (run, "--output", tmp_path / "no" / "page.html"),
        "There is no file": (run, "--data", tmp_path / "none.jsonl", "--cpu-devices", 1),
    }
    for message, argv in mistakes.items():
        status, _, err = runs.command(capsys, "report", *argv)
        assert (status, message in err) == (2, True), err


def in_browser(page, folder):
    """The document as it stands once its scripts, if any, have run."""
    (file := folder / "opened.html").write_text(page)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *flags, "--dump-dom", file.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_script_in_a_record_is_shown_and_not_run(run, tmp_path, capsys):
    pair = {"prompt": SCRIPT, "chosen": SCRIPT, "rejected": "no", "subset": SCRIPT}
    both_ways = [pair, pair | {"chosen": "no", "rejected": SCRIPT}]
    page = report(
        capsys, tmp_path, run, "--data", runs.write_jsonl(tmp_path / "x.jsonl", both_ways)
    )
    # The page's policy forbids scripts as well. Without it, the escaping is tested alone.
    page, policies = re.subn(r'<meta http-equiv="Content-Security-Policy".*?>', "", page)
    document = in_browser(page, tmp_path)
    assert policies == 1
    assert "<title>jaxrm: " in document
    assert "<script" not in document
    assert document.count(html.escape(SCRIPT, quote=False)) == 4
    assert "<title>ran</title>" in in_browser(html.unescape(page), tmp_path)
