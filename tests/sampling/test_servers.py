"""A policy behind a URL: llama.cpp's server, and a mock for what goes wrong."""

import contextlib
import http.server
import json
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest

import jaxrm
from jaxrm.sampling.stops import end_of_turn
from tests.inference.servers import wait_until
from tests.sampling import gguf_files
from tests.solving.scripted import PROBLEM


@pytest.fixture(scope="module")
def llama_cpp(speller, tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not installed")
    gguf_files.save(speller, path := tmp_path_factory.mktemp("gguf") / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --api-key secret --offline -t 1 -np 2 -c 512".split()
    with (
        subprocess.Popen(["llama-server", "-m", path, *flags]) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_API_KEY", "secret")
        yield f"http://127.0.0.1:{port}"
        process.kill()


def test_llama_cpp_gives_the_greedy_text_of_the_model(llama_cpp, speller):
    records = ["One?", {"messages": [{"role": "user", "content": "Two?"}]}]
    options = {"max_new_tokens": 8, "logprobs": True}
    ours = jaxrm.Generator(speller, cpu_devices=1).generate(records, **options)
    theirs = jaxrm.Generator(llama_cpp, tokenizer=speller, timeout=60).generate(records, **options)
    assert theirs == [x | {"logprobs": pytest.approx(x["logprobs"], abs=0.02)} for x in ours]


def test_llama_cpp_samples_by_the_seed_and_stops(llama_cpp):
    server, options = jaxrm.Generator(llama_cpp + "/v1", timeout=60), {"n": 6, "temperature": 1}
    (line,) = server.generate(["One?"], **options)
    assert len(set(line["texts"])) > 3
    (cut,) = server.generate(["One?"], stop="b", batch_size=1, **options)
    assert cut["texts"] == [text.partition("b")[0] for text in line["texts"]] != line["texts"]


def test_a_search_takes_its_steps_from_llama_cpp(llama_cpp, speller, tiny):
    policies = jaxrm.Generator(speller, cpu_devices=1), jaxrm.Generator(llama_cpp, timeout=60)
    scorer, records = jaxrm.Scorer(tiny("llama", "sequence"), cpu_devices=1), [{"question": "One?"}]
    text = policies[0].generate(["One?\n"], max_new_tokens=8)[0]["text"]
    options = {"method": "beam", "samples": 1, "temperature": 0, "max_new_tokens": 8}
    ours, theirs = (
        jaxrm.search(policy, scorer, records, step_separator=text[0], **options)
        for policy in policies
    )
    assert (theirs, ours[0]["response"], text.count(text[0]) > 1) == (ours, text, True)
    options |= {"samples": 4, "temperature": 1, "max_new_tokens": 100, "step_separator": "e"}
    assert "cut" not in jaxrm.search(policies[1], scorer, records, **options)[0]


def test_llama_cpp_goes_on_after_a_prompt_that_is_too_long(llama_cpp, caplog):
    server = jaxrm.Generator(llama_cpp, timeout=60)
    short, long = server.generate(["One?", "a" * 600], skip_long_prompts=True)
    assert (bool(short["text"]), long) == (True, {"text": "", "stopped": False})
    assert "record 2: its text is empty" in caplog.text


def test_llama_cpp_refuses_a_wrong_key(llama_cpp, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(jaxrm.UserError, match="401"):
        jaxrm.Generator(llama_cpp, timeout=60).generate(["One?"])


@contextlib.contextmanager
def mock(answer, models=({"id": "only"},)):
    """`answer` is from a request's body to a status and a reply, or to the events of a stream."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*((200, {"data": models}) if models else (404, {})))

        def do_POST(self):
            found = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            with contextlib.suppress(ConnectionError):
                self.reply(*found) if isinstance(found, tuple) else self.stream(found)

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def stream(self, events):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                line = event if isinstance(event, str) else f"data: {json.dumps(event)}"
                self.wfile.write(f"{line}\n\n".encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def piece(text, reason=None):
    return {"choices": [{"text": text, "finish_reason": reason}], "error": None}


def pings():
    while True:
        time.sleep(0.02)
        yield from (": ping", {"choices": []}, piece(""))


def test_requests_are_bounded_and_tried_again():
    seen, open_now, most = set(), [], []

    def answer(body):
        open_now.append(1)
        most.append(len(open_now))
        time.sleep(0.05)
        open_now.pop()
        if body["seed"] not in seen:
            seen.add(body["seed"])
            faults = (429, {}), (500, {}), (200, {"choices": []}), [{"error": {"code": 503}}]
            return faults[len(seen) % 4]
        return 200, piece(body["prompt"].upper(), "stop")

    with mock(answer) as url:
        lines = jaxrm.Generator(url).generate(list("abcd"), n=2, batch_size=3)
    assert [line["texts"] for line in lines] == [[letter] * 2 for letter in "ABCD"]
    assert (len(most), 1 < max(most) <= 3) == (16, True)


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((400, "too long"), jaxrm.UserError, "400.*too long"),
        ((400, "no such field"), jaxrm.UserError, "record 1: .*400.*no such field"),
        ([{"error": {"message": "bad seed", "code": 400}}], jaxrm.UserError, "400.*bad seed"),
        ([{"error": {"type": "invalid_request_error", "code": None}}], jaxrm.UserError, "400"),
        ((503, "busy"), jaxrm.RunError, "gave no text in 0.5 s"),
        ((200, {}), jaxrm.RunError, "unknown form"),
        ((200, piece("a", "abort")), jaxrm.RunError, "abort"),
        ([piece("a")], jaxrm.RunError, "ended within a sample"),
        (pings(), jaxrm.RunError, "no progress"),
    ],
)
def test_a_servers_fault_is_no_sample(reply, error, message):
    with mock(lambda body: reply) as url, pytest.raises(error, match=message):
        jaxrm.Generator(url, timeout=0.5).generate(["a"])


def test_a_slow_sample_may_take_longer_than_the_timeout():
    def slowly(body):
        assert body["stream"]
        for letter in "abcdefgh":
            time.sleep(0.2)
            yield piece(letter)
        yield from (piece("", "stop"), {"choices": [], "usage": {"completion_tokens": 9}})

    with mock(slowly) as url:
        (line,) = jaxrm.label(jaxrm.Generator(url, timeout=1), [PROBLEM], samples=1)
    assert line["outputs"][0]["response"] == "abcdefgh"


def test_ctrl_c_leaves_nothing_that_the_exit_would_wait_for(request):
    # A shell starts a background job with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    before, main, released = set(threading.enumerate()), threading.get_ident(), threading.Event()

    def interrupt(body):
        signal.pthread_kill(main, signal.SIGINT)
        released.wait(60)
        return 503, {}

    with mock(interrupt) as url:
        before |= set(threading.enumerate())
        with pytest.raises(KeyboardInterrupt):
            jaxrm.Generator(url).generate(["a"])
        left = set(threading.enumerate()) - before
        released.set()
    assert left and all(thread.daemon for thread in left)
    wait_until(lambda: not any(thread.is_alive() for thread in left))


def test_stops_are_found_here_after_the_reasoning_and_at_the_turns_end(speller):
    bodies = []

    def answer(body):
        bodies.append(body)
        return [*map(piece, text), piece("", "length")]

    stops = ["1st", "2nd", "3rd", "Q:", "</a>"]
    text = ["<think>Q", ": <a>1</a></think>", "<a>7<", "/a> Q:"]
    with mock(answer) as url:
        (line,) = jaxrm.label(url, [PROBLEM], samples=1, stop=stops, answer_pattern="<a>(.*)</a>")
        assert line["outputs"] == [{"response": "<think>Q: <a>1</a></think><a>7", "label": True}]
        policy = jaxrm.Generator(url, tokenizer=speller)
        text = ["Yes", end_of_turn(policy._policy.tokenization), "user: And?"]
        assert policy.generate(["a"]) == [{"text": "Yes", "stopped": True}]
    assert "stop" not in bodies[0]
    assert (bodies[0]["presence_penalty"], bodies[0]["frequency_penalty"]) == (0, 0)


@pytest.mark.parametrize("says_its_context", [True, False])
def test_a_sample_fits_the_servers_context(says_its_context, speller, caplog):
    """A character is a token. Only a server that names its context is never asked for too much."""
    refused = []

    def answer(body):
        if len(body["prompt"]) + body["max_tokens"] > 40:
            refused.append(body)
            return 400, {"message": "Requested token count exceeds the maximum context length"}
        return [piece(f"#### {len(body['prompt']) + body['max_tokens']}", "stop")]

    records = [{"question": "Q" * length, "answer": 40} for length in (5, 50, 30)]
    models = [{"id": "only", "max_model_len": 40 if says_its_context else None}]
    with mock(answer, models) as url:
        policy = jaxrm.Generator(url, tokenizer=speller if says_its_context else None)
        lines = jaxrm.label(policy, records, samples=1, skip_long_prompts=True)
        assert [(len(x["question"]), x["outputs"][0]["label"]) for x in lines] == [(5, 1), (30, 1)]
        assert "record 2: passed over" in caplog.text
        with pytest.raises(jaxrm.UserError, match=r"record 2: .* --skip-long-prompts"):
            policy.generate(records[:2])
        lines = policy.generate(records[:2], skip_long_prompts=True)
        assert lines == [{"text": "#### 40", "stopped": True}, {"text": "", "stopped": False}]
        assert "record 2: its text is empty" in caplog.text
    assert bool(refused) != says_its_context


def test_an_output_goes_on_only_with_the_same_served_model(speller, tmp_path):
    def label(url, **options):
        jaxrm.label(jaxrm.Generator(url, **options), [PROBLEM], output=str(tmp_path / "out"))

    def answer(body):
        return [piece("#### 7", "stop")]

    with mock(answer) as url, mock(answer, models=()) as moved:
        label(url)
        label(moved, served_model="only")
        with pytest.raises(jaxrm.UserError, match="another policy's served model"):
            label(url, served_model="other")
        with pytest.raises(jaxrm.UserError, match="another policy's tokenizer"):
            label(url, tokenizer=speller)


def test_what_a_server_lacks_is_named():
    with mock(None, models=[{"id": "a"}, {"id": "b"}]) as url:
        for record, options, message in [
            ("a", {}, "--served-model"),
            ("a", {"ids": True}, "--ids needs"),
            ({"messages": [{"role": "user", "content": "a"}]}, {}, "--tokenizer"),
        ]:
            with pytest.raises(jaxrm.UserError, match=message):
                jaxrm.Generator(url).generate([record], **options)
