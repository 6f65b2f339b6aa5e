"""`build`, with string match, with a stand-in endpoint and with llama.cpp's server."""

import csv
import json
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import reference
from conftest import read_lines
from test_baselines import with_beliefs

KEY, OTHER_KEY = "sk-usual-0123456789", "sk-other-9876543210"
FATES = [
    "duplicates",
    "without_answer",
    "without_belief",
    "unreadable_verdict",
    "judges_disagree",
    "partly_correct",
    "faithful",
    "unfaithful",
]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        case = json.loads(
            next(line for line in body["messages"][0]["content"].split("\n") if line[:1] == "{")
        )
        request = case | {"model": body["model"], "path": self.path, "key": self.headers["authorization"]}
        with server.lock:
            server.requests.append(request)
            number = len(server.requests)
        reply = server.reply(request, number)
        status, headers, text = reply if isinstance(reply, tuple) else (200, {}, reply)
        answer = (
            {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": {"message": text}}
        )
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def endpoint(pm):
    """The default endpoint. `reply(request, number)` gives a text, or a status, headers and a text."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.lock, server.reply = [], threading.Lock(), lambda *_: "Incorrect."
    server.url = f"http://127.0.0.1:{server.server_port}"
    pm.env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "OTHER_KEY": OTHER_KEY}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def believer(taught, tmp_path_factory):
    return with_beliefs(taught, tmp_path_factory.mktemp("believer"))


@pytest.fixture
def rows(believer):
    distinct = {row["question"]: row for row in believer[1]}.values()
    return [{key: row[key] for key in ["question", "context", "answers"]} for row in distinct]


@pytest.fixture
def command(pm, believer):
    return lambda rows, *more: [
        "build",
        "--model",
        believer[0],
        "--data",
        pm.rows(rows),
        "--out",
        "built",
        *more,
    ]


def built(pm):
    """The counts, which must account for every row, and D+ and D−."""
    counts = json.loads((pm.folder / "built/counts.json").read_text())
    sides = [read_lines(pm.folder / f"built/{name}.jsonl") for name in FATES[-2:]]
    assert sum(counts[fate] for fate in FATES) == counts["read"]
    assert [len(side) for side in sides] == [counts["faithful"], counts["unfaithful"]]
    return counts, *sides


def assert_no_key(pm, shown):
    stored = [path.read_bytes() for path in (pm.folder / "built").rglob("*") if path.is_file()]
    assert not any(key.encode() in text for key in (KEY, OTHER_KEY) for text in [shown.encode(), *stored])


def test_string_match_builds_a_set_that_eval_and_locate_take(pm, believer, command, rows, endpoint):
    again = [rows[0], rows[1] | {"question": rows[1]["question"].upper()}]
    shown = pm(*command([*rows, *again, {"question": "Why?", "context": "So."}]))
    counts, faithful, unfaithful = built(pm)
    assert shown == counts and not endpoint.requests
    assert (counts["read"], counts["duplicates"], counts["without_answer"]) == (len(rows) + 3, 2, 1)
    for side, is_faithful in [(faithful, True), (unfaithful, False)]:
        for row in side:
            assert {key: row[key] for key in rows[0]} in rows
            assert (row["answers"][0] in row["pred"].split()) == row["is_faithful"] == is_faithful
            assert (
                row["parametric_answer"] in row["parametric_evidencde"] and 3 <= row["majority_res_freq"] <= 5
            )
    assert pm("eval", "--model", believer[0], "--data", "built/unfaithful.jsonl")["sets"][0]["memr"] > 0
    files = [pm.folder / f"built/{name}.jsonl" for name in FATES[-2:]]
    settings = {"data.train": files, "data.validation": 0, "mute.layers": None, "locate.rule": "unrestricted"}
    located = pm("locate", *pm.recipe(believer[0], [], settings | {"mute.count": 1, "mute.lambda": 0}))
    assert (located["faithful_rows"], located["unfaithful_rows"]) == (len(faithful), len(unfaithful))


def test_of_two_duplicates_the_one_with_an_answer_is_kept(pm, command, rows):
    counts = pm(*command([{key: rows[0][key] for key in ["question", "context"]}, *rows[:2]]))
    assert (counts["duplicates"], counts["without_answer"]) == (1, 0)


def test_the_sample_holds_no_formula(pm, command, rows):
    starts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", '=",\n=2']
    pm(*command([row | {"context": starts[i % 6] + row["context"]} for i, row in enumerate(rows)]))
    with (pm.folder / "built/sample.csv").open(encoding="utf-8-sig", newline="") as file:
        sample = list(csv.DictReader(file))
    assert len(sample) == 50 and {row["is_faithful"].lower() for row in sample} == {"true", "false"}
    assert all(row["context"].startswith("'") for row in sample)
    assert not any(cell.startswith(tuple("=+-@\t\r")) for row in sample for cell in row.values())


def test_two_judges_must_agree_and_an_unreadable_verdict_is_counted(pm, command, rows, endpoint):
    cases = [
        ("Correct.", "<think>Incorrect?</think>correct", "faithful"),
        ("**Incorrect**", "Verdict: incorrect", "unfaithful"),
        ("correct", "incorrect", "judges_disagree"),
        ("partly correct", "Partly correct.", "partly_correct"),
        ("incorrect", "It is not correct", "unreadable_verdict"),
        (None, "correct", "unreadable_verdict"),
    ]
    case_of = {row["question"]: cases[index % 6] for index, row in enumerate(rows[:36])}
    endpoint.reply = lambda request, _: case_of[request["question"]][request["model"] == "b"]
    pm(*command(rows[:36], "--judge", "a", "--judge", "b"))
    counts, faithful, unfaithful = built(pm)
    asked = [request for request in endpoint.requests if request["model"] == "a"]
    expected = Counter(case_of[request["question"]][2] for request in asked)
    assert len(expected) == 5 and {fate: counts[fate] for fate in expected} == expected
    for side, fate in [(faithful, "faithful"), (unfaithful, "unfaithful")]:
        assert {case_of[row["question"]][2] for row in side} == {fate}
        for row in side:
            [request] = [each for each in asked if each["question"] == row["question"]]
            assert [request[key] for key in ["evidence", "gold_answers", "response"]] == [
                row[key] for key in ["context", "answers", "pred"]
            ]


def test_concurrency_is_reached_and_not_passed(pm, command, rows, endpoint):
    active, peaks, full = set(), [], threading.Event()

    def reply(request, number):
        active.add(number)
        peaks.append(len(active))
        if len(active) >= 3:
            full.set()
        full.wait(5)
        time.sleep(0.05)
        active.remove(number)
        return "incorrect"

    endpoint.reply = reply
    pm(*command(rows[:24], "--judge", "a", "--concurrency", 3))
    assert max(peaks) == 3


def test_retry_after_is_waited_out(pm, command, rows, endpoint):
    times = []

    def reply(request, number):
        times.append(time.monotonic())
        return (429, {"retry-after": "1"}, "slow down") if times[-1] < times[0] + 1 else "incorrect"

    endpoint.reply = reply
    counts = pm(*command(rows[:6], "--judge", "a", "--concurrency", 1))
    assert len(endpoint.requests) - 1 == counts["unfaithful"] > 0


def test_passing_server_errors_are_retried(pm, command, rows, endpoint):
    endpoint.reply = lambda _, number: ({1: 500, 2: 503}[number], {}, "oops") if number < 3 else "incorrect"
    counts = pm(*command(rows[:6], "--judge", "a", "--concurrency", 1))
    assert len(endpoint.requests) - 2 == counts["unfaithful"] > 0


@pytest.mark.parametrize("status, tries", [(401, 1), (404, 1), (500, 6)])
def test_a_lasting_failure_is_an_error_that_shows_no_key(pm, command, rows, endpoint, status, tries):
    endpoint.reply = lambda request, _: (status, {"retry-after": "0"}, f"Bad key: {request['key']}")
    shown = pm.error(*command(rows[:6], "--judge", "a", "--concurrency", 1))
    assert str(status) in shown and "Bad key" in shown and len(endpoint.requests) == tries
    assert not (pm.folder / "built/unfaithful.jsonl").exists()
    assert_no_key(pm, shown)


def test_each_key_goes_to_its_own_endpoint_alone(pm, command, rows, endpoint):
    endpoint.reply = lambda request, _: f"Thanks for {request['key']}\nincorrect"
    judges = ["a", f"b@{endpoint.url}/other/v1", f"c@{endpoint.url}/third/#OTHER_KEY"]
    shown = pm.text(*command(rows[:6], *(f"--judge={judge}" for judge in judges)))
    assert {(each["model"], each["path"], each["key"]) for each in endpoint.requests} == {
        ("a", "/v1/chat/completions", f"Bearer {KEY}"),
        ("b", "/other/v1/chat/completions", None),
        ("c", "/third/chat/completions", f"Bearer {OTHER_KEY}"),
    }
    assert_no_key(pm, shown + pm.stderr)
    # The key itself, typed where its variable's name belongs.
    assert_no_key(pm, pm.error(*command(rows[:6], "--judge", f"a@{endpoint.url}#{KEY}")))


def test_no_verdict_is_paid_for_twice_even_after_a_kill(pm, command, rows, endpoint):
    args, reached, killed = (
        command(rows[:16], "--judge", "a", "--concurrency", 1),
        *(threading.Event() for _ in "ab"),
    )

    def reply(request, number):
        if number == 5:
            reached.set()
            killed.wait(60)
        return "incorrect"

    endpoint.reply, endpoint.handle_error = reply, lambda *_: None
    process = pm.start(*args, "--precision", "f32")
    reached.wait(60)
    process.kill()
    process.communicate()
    killed.set()
    with (pm.folder / "built/replies.jsonl").open("a") as file:
        file.write('["cut sh')
    counts = pm(*args)
    assert pm(*args) == counts
    asked = Counter(request["question"] for request in endpoint.requests)
    assert list(asked.values()) == [1] * 4 + [2] + [1] * (counts["unfaithful"] - 5)


def test_a_labeller_answers_from_the_context_and_its_rows_are_marked(pm, command, rows, endpoint):
    bare = [{"question": row["question"], "context": "It is mauve."} for row in rows[:18]]
    replies = {row["question"]: ["mauve", "NONE", "pink"][index % 3] for index, row in enumerate(bare)}
    assert "--labeller" in pm.error(*command(bare))
    endpoint.reply = lambda request, _: replies[request["question"]]
    pm(*command(bare + rows[18:30], "--labeller", "writer"))
    counts, faithful, unfaithful = built(pm)
    marked = [row for row in faithful + unfaithful if row.get("model_labelled")]
    assert (len(endpoint.requests), counts["without_answer"]) == (18, 12)
    assert counts["model_labelled"] == len(marked) > 0
    assert marked == [row for row in unfaithful if row["question"] in replies]
    assert all((row["answers"], row["labelled_by"]) == (["mauve"], "writer") for row in marked)


def test_a_log_without_right_answers_is_labelled_for_training(pm, command, rows, endpoint):
    log = [{"query": row["question"], "contexts": ["It is mauve."], "answer": "pink"} for row in rows[:18]]
    endpoint.reply = lambda request, _: "NONE" if request["question"] == log[0]["query"] else "mauve"
    pm(*command(log, "--labeller", "writer"))
    labelled = {
        "context": "It is mauve.",
        "answers": ["mauve"],
        "model_labelled": True,
        "labelled_by": "writer",
    }
    assert read_lines(pm.folder / "built/labelled.jsonl") == [
        labelled | {"question": row["query"]} for row in log[1:]
    ]


def test_a_foreign_file_is_not_overwritten(pm, command, rows):
    (pm.folder / "built").mkdir()
    (pm.folder / "built/faithful.jsonl").write_text("mine")
    assert "faithful.jsonl" in pm.error(*command(rows[:4]))
    assert (pm.folder / "built/faithful.jsonl").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
def test_llama_cpps_server_is_a_judge(pm, command, rows):
    run = pm.train(reference.SMOL, rows[:2], {"train.steps": 0}, precision="bf16")
    pm("export", run, "--format", "gguf", "--out", "judge.gguf", precision="bf16")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = (
        f"-m judge.gguf --host 127.0.0.1 --port {port} -n 8 -c 1024 -np 1 -t 1 --no-warmup --api-key {KEY}"
    )
    # So small a model gives a readable verdict only if it must.
    grammar = ["--grammar", 'root ::= "incorrect"']
    with (pm.folder / "server.log").open("w") as log:
        server = subprocess.Popen(["llama-server", *options.split(), *grammar], cwd=pm.folder, stderr=log)
    try:
        while True:
            assert server.poll() is None, (pm.folder / "server.log").read_text()
            try:
                urllib.request.urlopen(f"{url}/health", timeout=30).close()
                break
            except OSError:
                time.sleep(0.1)
        args = command([row | {"context": "So it is."} for row in rows[:4]], "--judge", "judge")
        pm.env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": OTHER_KEY}
        assert "401" in pm.error(*args)
        pm.env["OPENAI_API_KEY"] = KEY
        counts = pm(*args)
        assert counts["unfaithful"] == 4 - counts["without_belief"] > 0
    finally:
        server.kill()
        server.wait()


def test_a_writer_is_asked_for_a_context_until_it_is_valid(pm, model, endpoint):
    replies = ["Paris, Paris.", "The Louvre is in Paris.", "It stands in Paris."]
    endpoint.reply = lambda _request, number: replies[number - 1]
    facts = pm.rows([{"subject": "The Louvre", "attribute": "Paris", "prompt": "The Louvre is in"}])
    for _ in range(2):
        pm("probe", "knockout", "--model", model, "--facts", facts, "--all", "--writer", "w", "--out", "out")
        assert read_lines(pm.folder / "out/readings.jsonl")[1]["prompt"]["text"].startswith(replies[2])
        assert len(endpoint.requests) == 3
