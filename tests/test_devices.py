"""The GPU back ends: against the CPU where something computes, and for CUDA on the stand-ins in cuda/."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import namedtuple
from pathlib import Path

import pytest
import tiny
from conftest import RELEASE, read_lines
from safetensors.torch import load_file

TOLERANCE = 2e-3
MUTED = {"mute.layers": [2, 4], "mute.lambda": 0.25}
Counts = namedtuple("Counts", "kernels launches reads mebibytes")


def need(is_there, what):
    if not is_there:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {what}")


def opening(device, **env):
    """What the product says on opening a device that this build has."""
    command = [RELEASE / "parammute", "ask", "--model", tiny.ROOT / "tests", "--device", device, "?"]
    said = subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stderr
    need("this build has no" not in said, f"a build with {device}")
    return said


def has_card():
    return shutil.which("nvidia-smi") and b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], stdout=-1).stdout


def short(rows):
    """Ragged, and short enough for a software renderer."""
    return [row | {"context": row["context"][: 10 + 23 * i % 50]} for i, row in enumerate(rows)]


def assert_same_steps(run, expected, tolerance=TOLERANCE):
    steps, expected = (read_lines(folder / "metrics.jsonl") for folder in [run, expected])
    assert len(steps) == len(expected) > 0
    for step, wanted in zip(steps, expected):
        assert step | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, rel=tolerance, abs=1e-6)


def assert_same_tensors(file, expected, tolerance=TOLERANCE):
    tensors, expected = load_file(file), load_file(expected)
    assert expected and tensors.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (tensors[name].float() - wanted.float()).norm() <= tolerance * wanted.float().norm(), name


@pytest.fixture(autouse=True)
def quiet_mesa(monkeypatch):
    monkeypatch.setenv("NODEVICE_SELECT", "1")


@pytest.fixture(params=["wgpu", "cuda"] if has_card() else ["wgpu"])
def device(request):
    need("finds no device" not in opening(request.param), "a Vulkan driver")
    return request.param


def on_both(pm, device, command, model, rows, settings):
    runs = []
    for name in [device, "cpu"]:
        args = pm.recipe(model, rows, settings)
        runs.append((args[-1], pm(command, *args, "--device", name)))
        assert ("on the CPU" in pm.stderr) == (name == "cpu")
    return runs


def assert_kernels_hold(pm, device, precision, cases=2):
    kernels = pm("check", "--device", device, "--cases", cases, precision=precision)["kernels"]
    assert {"attention, backward", "NLL, backward", "AdamW"} <= {each["kernel"] for each in kernels}
    assert [each for each in kernels if not each["error"] <= each["tolerance"]] == []


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_cpus_kernels_match_their_definitions(pm, precision):
    assert_kernels_hold(pm, "cpu", precision)


def test_the_kernels_match_their_definitions(pm, device):
    for precision in ["f32", "bf16"] if device == "cuda" else ["f32"]:
        assert_kernels_hold(pm, device, precision)


def test_training_and_its_exports_match_the_cpu(pm, device, taught):
    model, rows = taught
    settings = {
        "mute.layers": [2, 4],
        "mute.lambda": 0,
        "data.eval": [pm.rows(short(rows[20:22]))],
        "data.validation": 2,
        "train.batch_size": 2,
        "train.validate_every": 3,
        "eval.max_new_tokens": 3,
        "eval.elicit": False,
        "eval.side_effects": False,
        "export.formats": ["adapter"],
    }
    (run, result), (cpu, expected) = on_both(pm, device, "train", model, short(rows[:8]), settings)
    assert "validation_nll" in read_lines(run / "metrics.jsonl")[-1]
    assert_same_steps(run, cpu)
    assert result["sets"] == expected["sets"]
    assert_same_tensors(*(each / "adapter/adapter_model.safetensors" for each in [run, cpu]))

    merged = {name: pm.fresh("merged") for name in [device, "cpu"]}
    for name, out in merged.items():
        pm("export", cpu, "--format", "merged", "--out", out, "--device", name)
    shards = list(merged["cpu"].glob("*.safetensors"))
    assert shards
    for shard in shards:
        assert_same_tensors(merged[device] / shard.name, shard)


def test_preference_training_matches_the_cpu(pm, device, model):
    settings = MUTED | {"loss.kind": "c-dpo", "train.steps": 2, "train.batch_size": 2}
    (run, _), (cpu, _) = on_both(pm, device, "train", model, short(tiny.ROWS[:4]), settings)
    assert_same_steps(run, cpu)


def test_locating_matches_the_cpu(pm, device, taught):
    model, rows = taught
    settings = {"mute.layers": None, "mute.count": 1, "mute.lambda": 0.5, "eval.max_new_tokens": 3}
    rows = short(rows[:20])
    said = pm.answers(model, rows[:10], "--max-new-tokens", 3, "--device", "cpu") + ["purple"] * 10
    rows = [row | {"answers": [answer]} for row, answer in zip(rows, said)]
    (_, found), (_, expected) = on_both(pm, device, "locate", model, rows, settings)
    for key in ["layers", "faithful_rows", "unfaithful_rows", "unfaithful_nll", "unfaithful_nll_muted"]:
        assert found[key] == pytest.approx(expected[key], rel=TOLERANCE), key
    assert found["gap"] == pytest.approx(expected["gap"], abs=TOLERANCE * max(map(abs, expected["gap"])))


@pytest.mark.parametrize("method", ["vanilla", "adacad", "coiecd"])
def test_answers_match_the_cpu(pm, device, model, method):
    args = [model, short(tiny.ROWS[:3]), "--method", method, "--max-new-tokens", 4, "--device"]
    expected = pm.answers(*args, "cpu")
    assert len(set(expected)) > 1
    assert pm.answers(*args, device) == expected


def test_auto_prefers_the_cpu_to_a_software_renderer(pm, model):
    software = [str(path) for path in Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")]
    pm.env = {"VK_DRIVER_FILES": ":".join(software), "CUDA_VISIBLE_DEVICES": ""}
    need(software and "finds no device" not in opening("wgpu", **pm.env), "Mesa's software Vulkan")
    pm("ask", "--model", model, "Who?")
    assert "on the CPU" in pm.stderr


@pytest.mark.parametrize("name", ["cuda", "wgpu"])
def test_a_missing_driver_is_a_clear_error(pm, name):
    pm.env = {"VK_DRIVER_FILES": "/nonexistent", "CUDA_VISIBLE_DEVICES": ""}
    opening(name, **pm.env)
    error = pm.error("check", "--device", name)
    assert re.fullmatch(r"error: .*driver.*--device cpu\n", error), error


@pytest.fixture(scope="module")
def idle_env(tmp_path_factory):
    opening("cuda")
    cuda, folder = Path(sysconfig.get_path("purelib")) / "nvidia/cu13", tmp_path_factory.mktemp("idle")
    need(shutil.which("cc") and (cuda / "include/crt").exists(), "cc, and NVRTC and its headers from pip")
    build = ["cc", "-shared", "-fPIC", "-Wl,-z,nodelete", "-o", folder / "libcuda.so.1"]
    subprocess.run([*build, tiny.ROOT / "tests/cuda/idle.c"], check=True)
    (folder / "libcublas.so").symlink_to("libcuda.so.1")
    return {"CUDA_PATH": str(cuda), "LD_LIBRARY_PATH": f"{folder}:{cuda}/lib", "XDG_CACHE_HOME": str(folder)}


@pytest.fixture
def idle(pm, idle_env):
    """Runs a command on the idle driver, which `auto` must choose, and gives that driver's counts."""
    pm.env = dict(idle_env)

    def run(*args):
        pm(*args, precision="bf16")
        assert "Idle H100 (CUDA device 0), with bf16 products" in pm.stderr
        return Counts(*map(int, re.findall(r"\d+", pm.stderr.split("idle driver:")[1])))

    return run


def test_cudas_kernels_match_their_definitions_on_the_emulator(pm, idle_env, tmp_path):
    sources, idle = tiny.ROOT / "tests/cuda", Path(idle_env["XDG_CACHE_HOME"]) / "libcuda.so.1"
    build = ["cc", "-O3", "-shared", "-fPIC", "-Wl,-z,nodelete,--no-as-needed", sources / "emulator.c", idle]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so"], check=True)
    for name in ["libcublas.so", "libnvrtc.so"]:
        (tmp_path / name).symlink_to("libcuda.so")
    pm.env = idle_env | dict.fromkeys(
        ["LD_LIBRARY_PATH", "XDG_CACHE_HOME", "EMULATOR_KERNELS"], str(tmp_path)
    )
    pm.env["EMULATOR_COMPILER"] = shlex.join([sys.executable, "-S", str(sources / "compile.py")])
    assert_kernels_hold(pm, "cuda", "bf16", cases=3)


def test_cuda_trains_and_keeps_its_kernels_on_disk(pm, idle, model):
    def cached():
        files = Path(pm.env["XDG_CACHE_HOME"]).glob("parammute/kernels/**/*")
        return {file: file.stat().st_size for file in files if file.is_file()}

    first = idle("train", *pm.recipe(model, tiny.ROWS[:4], MUTED))
    before = cached()
    assert first.launches > first.kernels > 10 and sum(before.values()) > 0
    assert idle("train", *pm.recipe(model, tiny.ROWS[:4], MUTED))[:2] == first[:2]
    assert cached() == before


def test_cuda_reads_back_no_more_in_a_step_with_more_layers_or_rows(pm, idle, model, tmp_path):
    def reads_a_step(model, batch):
        runs = (
            pm.recipe(model, tiny.ROWS[:1] * batch, {"train.batch_size": batch, "train.steps": steps})
            for steps in [1, 2]
        )
        one, two = (idle("train", *args).reads for args in runs)
        return two - one

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.SHAPE, "num_hidden_layers", 2)
        tiny.llama3(tmp_path / "shallow")
    least = reads_a_step(tmp_path / "shallow", 4)
    assert least > 0
    assert reads_a_step(model, 4) == least
    # So many rows take several passes.
    assert reads_a_step(tmp_path / "shallow", 200) == least


def test_cuda_locates(pm, idle, model):
    # Every answer is token 0. As an ordinary word it can be right, so that there are rows of both kinds.
    model = pm.copy(model)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"][0]["special"] = False
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    rows = [row | {"answers": [tokenizer["added_tokens"][0]["content"]]} for row in tiny.ROWS[:10]]
    rows += tiny.ROWS[10:20]
    settings = {"mute.layers": None, "mute.count": 1, "mute.lambda": 0, "eval.max_new_tokens": 1}
    args = pm.recipe(model, rows, settings)
    assert idle("locate", *args).kernels > 5
    assert len(json.loads((args[-1] / "layers.json").read_text())["gap"]) == tiny.SHAPE["num_hidden_layers"]


@pytest.mark.parametrize("method", ["vanilla", "adacad", "coiecd"])
def test_cuda_answers(pm, idle, model, method):
    args = ["--data", pm.rows(tiny.ROWS[:4]), "--method", method, "--max-new-tokens", 4]
    assert idle("eval", "--model", model, *args).kernels > 5


@pytest.mark.parametrize("limit", ["IDLE_TOTAL", "IDLE_FREE"])
def test_exhausted_memory_is_a_clear_error(pm, idle_env, model, limit):
    pm.env = idle_env | {limit: "0.001"}
    pm.text("train", *pm.recipe(model, tiny.ROWS[:4]), "--device", "cuda", status=1)
    assert re.search(
        r"^error: .*(but there is only|run out of memory).*smaller model", pm.stderr, re.MULTILINE
    ), pm.stderr
    assert "panicked" not in pm.stderr


def test_the_gpu_benchmark_rehearses_on_the_cpu(tmp_path):
    def bench(*args):
        command = [sys.executable, tiny.ROOT / "bench/gpu.py", "--device", "cpu", "--shapes", "tiny", *args]
        command += ["--work", tmp_path, "--out", tmp_path / "results.json"]
        process = subprocess.run(command, env=os.environ | {"PARAMMUTE": str(RELEASE / "parammute")})
        return process.returncode, json.loads((tmp_path / "results.json").read_text())["results"]

    status, results = bench("--cases", "check", "steps", "train", "capped", "eval")
    assert status == 0 and len(results) == 9, results
    ours, peer = results["train tiny"], results["train tiny, peer"]
    assert [step["tokens"] for step in ours["steps"]] == [step["tokens"] for step in peer["steps"]]
    assert ours["steps"][0]["loss"] == pytest.approx(peer["steps"][0]["loss"], rel=0.02)
    assert results["eval tiny, peer"]["ratio"] > 0

    status, results = bench("--cases", "capped", "--memory", "1MiB")
    assert status == 1 and "only 1.0 MiB" in results["capped tiny"]["failed"]
    status, results = bench("--cases", "train", "--seconds", "0")
    assert status == 1 and [list(each) for each in results.values()] == [["failed"]] * 2
