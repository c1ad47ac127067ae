"""`jaxrm inspect`"""

import io
import json
import sys

import pytest

from jaxrm.cli.main import main
from tests.data.samples import SAMPLES, assistant, user

MODEL = ["--model.name", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def inspect(capsys, *arguments):
    main(["inspect", *map(str, arguments)])
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in arguments else output


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_the_faults_of_pairs_are_counted(data, capsys):
    train = [
        pair("One", " long reply", " no"),
        pair("Two", " yes", " no"),
        pair("One", " long reply", " no"),
        pair("One", " no", " long reply"),
        pair("Three", " a" * 20, " no") | {"id": 5},
        pair(" b" * 20, " yes", " no"),
        {"prompt": "Four"},
    ]
    valid = [pair("Five", " a", " b"), pair("Two", " a", " b"), pair("Two", " no", " yes")]
    report = inspect(
        capsys,
        data.write("train.jsonl", train) + "@2",
        *("--data.valid", data.write("valid.jsonl", valid), "--data.max_length", 8),
        *("--data.skip_bad_records", "--json", *MODEL),
    )
    facts, held_out = report["sets"]["train"], report["sets"]["valid"]
    assert (facts["layout"], facts["examples"], facts["unused_columns"]) == ("pairs", 10, ["id"])
    assert facts["duplicates"] == {"count": 1, "first_records": [3]}
    assert facts["contradictions"] == {"count": 1, "first_records": [4]}
    assert facts["cut"] == {"examples": 2, "tokens": 2 * 14}
    assert (facts["dropped"], len(facts["skipped"])) == ({"identical within max_length": 1}, 1)
    assert facts["longer_wins"] == 3.5 / 5
    assert sum(bar["count"] for bar in facts["lengths"]["histogram"]) == facts["texts"] == 20
    assert held_out["texts_in_train"] == {"count": 1, "first_records": [3]}
    assert held_out["prompts_in_train"] == {"count": 2, "first_records": [2, 3]}
    # One|no|EOS|long|reply|EOS, Two|yes|EOS|no|EOS, and Three|no|EOS with six a's and an EOS.
    assert (report["sharing"]["separate"], report["sharing"]["merged"]) == (2 * 38, 6 + 5 + 10)


def test_tokens_are_shown_with_their_read_outs(data, capsys):
    output = inspect(capsys, data.write("a.jsonl", [SAMPLES["processbench"]]), *MODEL)
    assert r"Q|\n|>>a|\n{step=1}|b|\n{step=0}|c|\n{step=?}|<|im_end|>" in output


@pytest.mark.parametrize("name", ["helpsteer", "document", "ranking", "ovm", "text"])
def test_other_kinds_of_data(data, capsys, name):
    assert f" {name} (" in inspect(capsys, data.write("a.jsonl", [SAMPLES[name]]), *MODEL)


def test_text_stays_text(data, capsys):
    path = data.write("a.jsonl", [{"text": "\x1b[2J[red]" + " a" * 500, "\x1b[1m": 1}])
    output = inspect(capsys, path, *MODEL)
    assert output.replace("\n", "").isprintable() and "red" in output and "more)" in output


def test_characters_that_the_output_cannot_encode_are_spelt_out(data, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["inspect", data.write("a.jsonl", [{"text": "café"}]), *MODEL])
    assert rb"\xe9" in sys.stdout.buffer.getvalue()


def test_a_recipe_sets_the_rules_and_a_file_replaces_its_data(data, capsys):
    arguments = ["--config", "vm_mistral", *MODEL]
    report = inspect(capsys, data.write("a.jsonl", [SAMPLES["value"]]), *arguments, "--json")
    (text,) = report["examples"][0]["texts"]
    assert "".join(text["tokens"]) == SAMPLES["value"]["prompt_answer"]
    assert text["readouts"] == [{"position": len(text["ids"]) - 1, "name": "label", "target": 0.5}]
    with pytest.raises(SystemExit, match="2"):
        inspect(capsys, data.write("b.jsonl", [SAMPLES["pairs"]]), *arguments)
    assert "needs labelled texts" in capsys.readouterr().err


def test_public_data_has_the_figures_of_its_description(capsys, shared_data):
    pairs = inspect(capsys, shared_data / "gsm8k/pairs_test.jsonl", "--json", *MODEL)
    assert pairs["sets"]["train"]["longer_wins"] == pytest.approx(0.54, abs=0.02)


def test_what_an_objective_reads_of_a_run_is_marked(data, capsys):
    run = {"traj": [user("Q"), assistant("a"), user("More"), assistant("b"), user("Ta")]}
    path = data.write("a.jsonl", [run | {"reward": 1}])

    def shown(*flags):
        output = inspect(capsys, path, *MODEL, "--objective.name", *flags)
        return "".join(output.partition("record 1")[2].replace("|", "").split())

    verifier = shown("verifier", "--objective.discount", 0.5)
    assert r"[[a<im_end>\n{value=0.5}]]<im_start>user\nMore" in verifier
    assert verifier.endswith(r"[[>>b<im_end>\n{label=1}]]")
    assert r"a<im_end>\n{step=1}<im_start>" in shown("process")
    assert shown("binary").endswith(r"Ta<im_end>\n{label=1}")
    assert shown("causal_lm", "--objective.assistant_only").count("[[") == 2
