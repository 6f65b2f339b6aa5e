"""Reports, as Chromium shows them."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from conftest import Product, read_lines
from playwright.sync_api import sync_playwright
from test_devices import need
from tiny import ROWS

HOSTILE = "<img src=x onerror=alert(1)>&amp;\"'<script>alert(2)</script></svg>]]>{{7*7}}"
SET = "<img src=x onerror=alert(3)>&\"'" + "W" * 60
KINDS = ["train", "eval", "sweep"]


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    pm, model = Product(tmp_path_factory.mktemp("reports")), models["llama3"]
    labelled = [row | {"pred": "so", "is_faithful": index % 2} for index, row in enumerate(ROWS[:24])]
    rows = [
        {
            "question": f"{index}: {row['question']}" + f" {HOSTILE} zebra {'w' * 90}" * (index % 3 == 0),
            "context": f"{HOSTILE} {row['context']}",
            "answers": ["unknown"],
            "parametric_answer": HOSTILE,
        }
        for index, row in enumerate(ROWS[100:160])
    ]
    settings = {"eval.max_new_tokens": 1, "train.learning_rate": 0.003}
    located = {"mute.layers": None, "mute.count": 1, "mute.lambda": 0.5, "locate.rule": "unrestricted"}
    # Every other gold answer is the tuned model's word, so that some answers get better and some worse.
    tuned = pm.train(model, labelled, settings | located)
    for index, words in enumerate(
        zip(*(pm.answers(each, rows, "--max-new-tokens", 1) for each in (model, tuned)))
    ):
        if re.fullmatch("[a-z]{2,}", word := words[index % 2]) and word not in ("an", "the"):
            rows[index]["answers"] = [word]
    test = pm.rows(rows).rename(pm.folder / f"{SET}.jsonl")
    settings["data.eval"] = [test]
    run = pm.train(model, labelled, settings | located | {"eval.side_effects": True})
    pm("eval", "--model", model, "--data", test, "--max-new-tokens", 1, "--out", "eval")
    names = [json.dumps(name) for name in (HOSTILE, "<b>\u0001&")]
    (pm.folder / "plan.toml").write_text(
        "[[variant]]\nname = {}\ngrid.loss.beta = [0, 1]\n[[variant]]\nname = {}\n".format(*names)
    )
    sweep = pm.recipe(model, labelled, settings)
    pm("sweep", *sweep, "--plan", "plan.toml")
    return dict(zip(KINDS, [run, pm.folder / "eval", sweep[-1]]))


@pytest.fixture(scope="module")
def browser():
    need(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, folders, kind):
    """The report on a phone. It must fetch nothing, raise nothing and open no dialog."""
    page, events = browser.new_page(viewport={"width": 375, "height": 800}, offline=True), []
    address = (folders[kind] / "report.html").as_uri()
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(address)
    yield page
    page.close()
    assert events == [address]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_filter_shows_answers_by_kind_and_words(page, folders, kind):
    def follows(name):
        rows = read_lines(next(folders[kind].glob(f"**/{name}.jsonl")))
        return rows, [row["prediction"].lower() == row["answers"][0] for row in rows]

    rows, good = follows("predictions")
    if kind == "train":
        good = [now and not before for now, before in zip(good, follows("base-predictions")[1])]
    shown, everything = page.locator("article:visible"), page.locator("article").count()
    assert shown.count() == everything > sum(good)
    page.select_option("#kind", "better" if kind == "train" else "follows the context")
    texts = shown.all_text_contents()
    assert len(texts) == sum(good)
    assert all(any(row["question"] in text for text in texts) for row, is_good in zip(rows, good) if is_good)
    page.fill("#words", " ZEBRA  ww")
    assert 0 < shown.count() == sum("zebra" in text for text in texts) < len(texts)
    assert page.inner_text("#shown") == f"{shown.count()} of {everything}"
    page.fill("#words", "zebra giraffe")
    assert shown.count() == 0
    page.fill("#words", "")
    page.select_option("#kind", "")
    assert shown.count() == everything


@pytest.mark.parametrize("kind", KINDS)
def test_users_text_stays_text(page, folders, kind):
    text = page.text_content("body")
    assert HOSTILE in text and SET in text
    assert page.locator("img, td b, svg b, [onerror]").count() == 0
    assert page.locator("script").count() == (kind != "sweep")
    figures = list((folders[kind] / "figures").iterdir())
    assert len(figures) == page.locator("figure > svg").count() > 0
    for figure in figures:
        tags = {node.tag.split("}")[1] for node in ElementTree.parse(figure).iter()}
        assert "text" in tags and not tags & {"img", "script", "b"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_comes_first_and_nothing_overflows_on_a_phone(page):
    page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true })")
    assert page.locator("#verdict").bounding_box()["y"] < page.locator("h2").first.bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("kind", ["train"])
def test_a_long_set_name_leaves_the_change_in_view(page):
    page.set_viewport_size({"width": 800, "height": 800})
    change = page.locator("th", has_text="change").first.bounding_box()
    assert change["x"] + change["width"] <= 800
