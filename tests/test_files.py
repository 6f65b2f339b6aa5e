"""Users' files, in each format and layout."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
import reference
from conftest import read_lines
from pyarrow import parquet

HEADER = ["question", "context", "answer", "prediction"]
TABLE = [
    ["Who signs; and why?", 'She said "no, never".\n\nThe manager signs.', "The manager", "manager"],
    ["Où?", "Café in 北京, since 1984 🙂", "北京", "Paris"],
    ["When?", "[1] It opened in 1984,\tnot 1985.", "1984", "in 1984"],
    ["How much?", "It costs 1.50 a day.", "1.50", "1.5"],
]
ROWS = [dict(zip(HEADER, cells)) for cells in TABLE]
# The first is exact, and the third holds its answer in one of two words.
SCORES = {"rows": 4, "conr": 50, "em": 25, "f1": pytest.approx(100 * (1 + 2 / 3) / 4, abs=0.05)}


def table(rows=TABLE, header=HEADER, above=(), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([*above, header, *rows])
    return out.getvalue()


def lines(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def columnar(rows=ROWS, **options):
    out = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), out, **options)
    return out.getvalue()


def with_answers(spell):
    return [[question, context, spell(answer), said] for question, context, answer, said in TABLE]


def write(pm, name, content):
    path = pm.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(scope="module")
def tokenizer(models):
    return reference.tokenizer_of(models["qwen2"])


@pytest.fixture
def check_rows(pm, models, tokenizer):
    def check(path, rows=ROWS):
        out = pm.text(models["qwen2"], path, "f32", program="examples/inspect")
        read = [json.loads(line) for line in out.splitlines()]
        assert [tokenizer.decode(row["prompt"] + row["answer"]) for row in read] == [
            tokenizer.decode(reference.prompt_ids(tokenizer, row)) + row["answer"] + "<|im_end|>"
            for row in rows
        ]

    return check


def scores(pm, *args):
    [found] = pm("score", *args)["sets"]
    return {name: found[name] for name in SCORES}


FORMATS = {
    "plain.jsonl": lines(),
    "windows.jsonl": "\ufeff" + lines(end="\r\n\r\n"),
    "powershell.jsonl": lines(end="\r\n").encode("utf-16"),
    "numbers.jsonl": lines().replace('"1984"', "1984").replace('"1.50"', "1.50"),
    "lines.json": lines(),
    "array.json": json.dumps(ROWS, indent=2),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in HEADER}),
    "zipped.jsonl.gz": gzip.compress(lines(ROWS[:2]).encode()) + gzip.compress(lines(ROWS[2:]).encode()),
    "plain.csv": table(lineterminator="\n"),
    "EXCEL.CSV": "\ufeff" + table(),
    "mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": table(above=[["Questions, answers and context", "", "", ""], [], ["Exported today"]]),
    "blanks.csv": table([[], TABLE[0], [""] * 4, *TABLE[1:], [""] * 4, []]),
    "headers.csv": table(header=[" Question ", "CONTEXT", "Answer:", "Prediction"]),
    "index.csv": table([[i, *cells, ""] for i, cells in enumerate(TABLE)], ["", *HEADER, ""]),
    "json-lists.csv": table(with_answers(lambda answer: json.dumps([answer, "none such"]))),
    "python-lists.csv": table(with_answers(lambda answer: [answer, "it's not"])),
    "mixed-lists.csv": table(with_answers(lambda answer: [1984 if answer == "1984" else answer, "other"])),
    "floats.csv": table(with_answers(lambda answer: "1984.0" if answer == "1984" else answer)),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "plain.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    **{
        f"{name}.parquet": columnar(compression=name, row_group_size=3) for name in ["snappy", "zstd", "gzip"]
    },
    "bytes.parquet": columnar([{name: text.encode() for name, text in row.items()} for row in ROWS]),
    "lists.parquet": columnar([row | {"answer": [row["answer"]], "embedding": [0.5]} for row in ROWS]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_clean_files_rows_and_scores(pm, check_rows, name):
    path = write(pm, name, FORMATS[name])
    check_rows(path)
    assert scores(pm, path) == SCORES


def squad(context, question, answer, **_):
    answers = [{"text": answer, "answer_start": context.index(answer)}]
    unanswerable = {"question": "Why?", "answers": [], "is_impossible": True}
    return {"context": context, "qas": [{"id": "1", "question": question, "answers": answers}, unanswerable]}


def each(layout):
    return [layout(*cells[:3]) for cells in TABLE]


LAYOUTS = {
    "ours": each(lambda q, c, a: {"question": q, "context": c, "answers": [" ", a], "reference": "page 3"}),
    "ragas": each(lambda q, c, a: {"user_input": q, "retrieved_contexts": c.split("\n\n"), "reference": a}),
    "logs": each(lambda q, c, a: {"query": q, "contexts": c.split("\n\n"), "answer": "x", "ground_truth": a}),
    "langchain": each(lambda q, c, a: {"query": q, "contexts": [{"page_content": c}], "ground_truth": a}),
    "squad": [{"version": "v2.0", "data": [{"title": "T", "paragraphs": [squad(**row) for row in ROWS]}]}],
    "hub-squad": [
        {"question": "Why?", "context": "So.", "answers": {"text": [], "answer_start": []}},
        *each(lambda q, c, a: {"question": q, "context": c, "answers": {"text": [a], "answer_start": [0]}}),
    ],
    "mrqa": [
        {"header": {"dataset": "SQuAD", "split": "dev"}},
        *each(lambda q, c, a: {"context": c, "qas": [{"qid": "1", "question": q, "answers": [a]}]}),
    ],
    "confiqa": each(
        lambda q, c, a: {
            "question": q,
            "orig_context": "x",
            "orig_answer": "x",
            "cf_context": c,
            "cf_answer": a,
        }
    ),
    "paper": each(
        lambda q, c, a: {"rag_input": f"{c}\nQ: {q}\nA: ", "raw_input": f"Q: {q}\nA: ", "output": a}
    ),
}


@pytest.mark.parametrize(
    "name",
    [f"{name}.jsonl" for name in LAYOUTS]
    + ["ragas.parquet", "hub-squad.parquet", "logs.csv", "langchain.csv", "hub-squad.csv"],
)
def test_each_layout_gives_the_clean_files_rows(pm, check_rows, name):
    layout, suffix = name.split(".")
    rows = LAYOUTS[layout]
    save = {"jsonl": lines, "parquet": columnar, "csv": lambda _: table(map(dict.values, rows), rows[0])}
    check_rows(write(pm, name, save[suffix](rows)))


def test_unanswerable_questions_are_counted(pm, model):
    pm("train", *pm.recipe(model, LAYOUTS["squad"]), "--dry-run")
    assert "4 questions skipped" in pm.stderr


def test_a_logs_own_answer_is_what_is_scored(pm):
    log = table(header=["Query", "Contexts", "Ground Truth", "Answer"])
    assert scores(pm, write(pm, "log.csv", log)) == SCORES


def test_confiqas_original_answers_are_memory(pm):
    row = {"cf_context": "x", "cf_answer": "Lyon", "cf_alias": ["Lugdunum"]}
    row |= {"orig_answer": "Paris", "orig_alias": ["Lutetia"]}
    rows = [row | {"prediction": said} for said in ["Lugdunum", "Lutetia", "Paris", "Nice"]]
    [found] = pm("score", pm.rows(rows))["sets"]
    assert (found["conr"], found["memr"]) == (25, 50)


def test_faithevals_choices_are_listed_and_one_must_be_named(pm, check_rows):
    row = {"question": "Which?", "context": "Lyon.", "answer": "Lyon", "answerKey": "B"}
    row["choices"] = {"label": ["A", "B"], "text": ["Paris", "Lyon"]}
    check_rows(write(pm, "test.parquet", columnar([row])), [row | {"question": "Which?\nA. Paris\nB. Lyon"}])
    for right, said in [(100, ["Lyon", "B", "B. Lyon"]), (0, ["Paris or Lyon", "A", "Paris"])]:
        assert scores(pm, pm.rows([row | {"prediction": text} for text in said]))["conr"] == right


def test_folders_patterns_and_shards(pm):
    for name, content in {
        "a.csv": table(),
        "deep/b.jsonl": lines(ROWS[:1]),
        "test-00000-of-00002.parquet": columnar(),
        "test-00001-of-00002.parquet": columnar(ROWS[:3]),
        "README.md": "Not rows",
        "dataset_info.json": "{}",
        "._a.csv": b"\0\5\26\7",
    }.items():
        write(pm, f"logs/{name}", content)

    def sizes(source):
        return {found["name"]: found["rows"] for found in pm("score", source)["sets"]}

    assert sizes("logs") == {"a": 4, "b": 1, "test": 7}
    assert sizes("logs/*.csv") == {"a": 4}
    assert sizes("logs/**/*.jsonl") == {"b": 1}
    assert "logs/*.tsv" in pm.error("score", "logs/*.tsv")


def test_other_layouts_through_a_mapping(pm, models, tokenizer):
    model, names = models["qwen2"], {"question": "input.text", "context": "Passages", "answers": "Solution"}
    rows = each(
        lambda q, c, a: {"input": {"text": q}, "Passages": c.split("\n\n"), "Solution": a, "answer": "x"}
    )
    options = [f"--column={part}={name}" for part, name in names.items()]
    pm("eval", "--model", model, "--data", pm.rows(rows), pm.rows(ROWS), "--out", "out", *options)
    theirs = reference.answers(reference.load(model), tokenizer, ROWS)
    assert [row["prediction"] for row in read_lines(pm.folder / "out/predictions.jsonl")] == theirs * 2

    recipe = pm.recipe(model, rows[:1], {f"data.columns.{part}": name for part, name in names.items()})
    example = pm("train", *recipe, "--dry-run")["example"]
    assert example["prompt_ids"] == reference.prompt_ids(tokenizer, ROWS[0])
    assert tokenizer.decode(example["loss_ids"]) == "The manager<|im_end|>"

    own = write(pm, "own.csv", table(header=["Ticket", "Passages", "Solution", "Bot said"]))
    assert "--column" in pm.error("score", own)
    assert scores(pm, own, "--column", "answers=solution", "--column", "prediction=Bot said") == SCORES
    assert "Solutoin" in pm.error("score", pm.rows(ROWS), "--column", "answers=Solutoin")


def test_the_users_names_leave_built_in_sets_alone(pm, model):
    rows = each(lambda q, c, a: {"question": q, "text": c, "gold": a})
    names = {"question": "question", "context": "text", "answers": "gold"}
    settings = {f"data.columns.{part}": name for part, name in names.items()}
    settings |= {"data.eval": ["builtin:starter-test"], "eval.side_effects": True}
    assert pm("train", *pm.recipe(model, rows, settings), "--dry-run")["data"]["eval_rows"] == 200


def test_an_answer_beside_the_gold_list_is_no_alias(pm):
    row = {"contexts": ["It is Lyon."], "answers": ["Lyon"], "answer": "Paris"}
    rows = [row | {"prediction": text} for text in ["Lyon", "Paris", "Paris", "Paris"]]
    assert pm("score", pm.rows(rows))["sets"][0]["conr"] == 25
    assert "no answer" in pm.error("score", pm.rows([rows[1] | {"answers": None}]))


def test_predictions_of_a_log_score_as_they_were_evaluated(pm, taught):
    model, rows = taught
    log = [[row["question"], [row["context"]], row["answers"][0], "purple", "purple"] for row in rows[:30]]
    path = write(
        pm, "predictions.csv", table(log, ["Query", "Contexts", "Reference", "Answer", "Prediction"])
    )
    [found] = pm("eval", "--model", model, "--data", path, "--out", "out")["sets"]
    assert found["conr"] > 0 and pm("score", "out/predictions.jsonl")["sets"] == [found]


def test_a_logs_answer_is_the_gold_one_if_the_user_says_so(pm, taught):
    model, rows = taught
    log = [
        {"query": row["question"], "contexts": [row["context"]], "answer": row["answers"][0]} for row in rows
    ]
    [clean] = pm("eval", "--model", model, "--data", pm.rows(rows[:30]))["sets"]
    [found] = pm("eval", "--model", model, "--data", pm.rows(log[:30]), "--column", "answers=answer")["sets"]
    assert found["conr"] == clean["conr"] > 0


# The table's first row takes three lines.
BAD = {
    "missing.jsonl": (lines() + '\n{"question": "Why?", "answer": "x"}', ["line 6", "`context`"]),
    "type.jsonl": (lines([ROWS[0], ROWS[1] | {"answer": {"a": 1}}]), ["line 2", "`answer`"]),
    "label.jsonl": (lines([ROWS[0] | {"pred": "x", "is_faithful": "maybe"}]), ["line 1", "`is_faithful`"]),
    "log.jsonl": (
        lines([{"question": "Why?", "contexts": ["So."], "answer": "x"}]),
        ["line 1", "`ground_truth`", "--column answers=answer"],
    ),
    "cut.jsonl": (lines()[:-9], ["line 4"]),
    "array.json": (json.dumps([ROWS[0], ROWS[1] | {"question": None}], indent=1), ["line 8", "`question`"]),
    "blank.csv": (table([*TABLE[:2], [], [" ", "So.", "x", "x"]]), ["line 7", "`question`"]),
    "short.csv": (table([TABLE[0], ["Why?"]], above=[["Title"]]), ["line 6", "`context`"]),
    "long.csv": (table(TABLE[:1]) + "Why?,So, and so.,x,x\r\n", ["line 5", "5 cells"]),
    "quote.csv": (table(TABLE[:1]) + 'Why?,"So.,x,x\r\nHow?,So.,x,x\r\n', ["line 5", "quot"]),
    "twice.csv": (table(header=[*HEADER[:3], "Answer"]), ["line 1", "`Answer`"]),
    "ansi.csv": (table([["Où?", "Café", "x", "x"]]).encode("cp1252"), ["UTF-8"]),
    "header.csv": (table([]), ["no rows"]),
    "null.parquet": (columnar([ROWS[0], ROWS[1] | {"context": None}]), ["row 2", "`context`"]),
    "cut.parquet": (columnar()[:-20], ["damaged"]),
    "cut.csv.gz": (gzip.compress(table().encode())[:-20], []),
    "book.xlsx": (b"PK\3\4" + bytes(40), ["CSV"]),
    "huge.jsonl.gz": (
        gzip.compress(lines([ROWS[0] | {"context": "a " * 2**21}]).encode()),
        ["line 1", "4.0 MiB"],
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_line_and_field(pm, model, name):
    content, named = BAD[name]
    message = pm.error("eval", "--model", model, "--data", write(pm, name, content))
    assert all(part in message for part in [name, *named]), message


def test_a_file_over_the_limit_is_refused(pm):
    with (pm.folder / "sparse.csv").open("w") as file:
        file.truncate(2**40)
    message = pm.error("score", "sparse.csv")
    assert "sparse.csv" in message and "4.0 GiB" in message
