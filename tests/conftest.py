import json
import os
import shutil
import subprocess

import pytest
import tiny

RELEASE = tiny.ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"

# Beliefs as the `taught` model can give them.
BELIEF = {
    "locate.labels": "belief",
    "locate.belief_prompt": "\nQ: {question}\nA: ",
    "locate.temperature": 0.5,
}


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Product:
    """The release binary, run in a folder of its own."""

    def __init__(self, folder):
        self.folder, self.env, self.count = folder, {}, 0

    def fresh(self, stem):
        self.count += 1
        return self.folder / f"{stem}{self.count}"

    def rows(self, rows):
        path = self.fresh("rows").with_suffix(".jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def copy(self, model):
        return shutil.copytree(model, self.fresh("model"))

    def start(self, *args, program="parammute"):
        command, pipe = [RELEASE / program, *map(str, args)], subprocess.PIPE
        return subprocess.Popen(
            command, cwd=self.folder, env=os.environ | self.env, stdout=pipe, stderr=pipe, text=True
        )

    def text(self, *args, status=0, **options):
        process = self.start(*args, **options)
        out, self.stderr = process.communicate()
        assert process.returncode == status, self.stderr
        return out

    def __call__(self, *args, precision="f32"):
        return json.loads(self.text(*args, "--json", "--precision", precision))

    def error(self, *args):
        self.text(*args, "--precision", "f32", status=1)
        return self.stderr

    def recipe(self, model, rows, settings=None):
        """Arguments for a short run that, unless told otherwise, mutes, evaluates and exports nothing."""
        settings = {
            "model": model,
            "data.train": [self.rows(rows)],
            "data.eval": [],
            "mute.layers": [],
            "lora.rank": 5,
            "train.batch_size": 4,
            "train.steps": 3,
            "train.learning_rate": 0.01,
            "eval.side_effects": False,
            "eval.elicit": False,
            "export.formats": [],
        } | (settings or {})
        path = self.fresh("recipe").with_suffix(".toml")
        path.write_text(
            "".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in settings.items() if v is not None)
        )
        return ["--recipe", path, "--out", self.fresh("run")]

    def train(self, model, rows, settings=None, **options):
        args = self.recipe(model, rows, settings)
        self("train", *args, **options)
        return args[-1]

    def answers(self, model, rows, *args, **options):
        out = self.fresh("eval")
        self("eval", "--model", model, "--data", self.rows(rows), "--out", out, *args, **options)
        return [row["prediction"] for row in read_lines(out / "predictions.jsonl")]

    def inspect(self, model, rows, *args, precision="f32"):
        out = self.text(model, self.rows(rows), precision, *args, program="examples/inspect")
        return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def pm(tmp_path):
    return Product(tmp_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in tiny.FAMILIES}
    for name, make in tiny.FAMILIES.items():
        make(folders[name])
    return folders


@pytest.fixture(params=tiny.FAMILIES)
def family(request, models):
    return models[request.param]


@pytest.fixture
def model(models):
    return models["llama3"]


@pytest.fixture(scope="session")
def taught(models, tmp_path_factory):
    """A tiny model that answers with one of three colours, and rows of which it gets some right."""
    colours = ["red", "blue", "green"]
    rows = [row | {"answers": [colours[len(row["question"]) % 3]]} for row in tiny.ROWS[:240]]
    pm = Product(tmp_path_factory.mktemp("taught"))
    closed = [row | {"context": ""} for row in rows[:120]]
    settings = {
        "train.steps": 150,
        "train.batch_size": 8,
        "lora.rank": 16,
        "loss.beta": 0,
        "export.formats": ["merged"],
    }
    return pm.train(models["llama3"], rows[:120] + closed, settings) / "merged", rows[60:]
