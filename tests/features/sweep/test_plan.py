"""Experiment files, checked and expanded without running anything."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xcheck
from tests.features.sweep.support import HEAD, HEALTHY, make_project, statuses
from xcheck.features.build import cache, content
from xcheck.features.build.cache import BuildCache
from xcheck.features.sweep.plan import Planner
from xcheck.features.sweep.settings import check_resources

TOP = 'data = "images"\npreprocess = "unit"\n'
KERNELS = '[[port]]\nmodel = "int8.tflite"\nmatrix = { "options.kernels" = ["reference", "builtin", "xnnpack"] }\n'
PORT = HEAD + "[[port]]\n"


def plan(file):
    return Planner(file, Path("xcheck.db").absolute(), BuildCache(), None, False).plan(())


def test_a_dry_run_shows_the_plan_and_creates_nothing(cli, project, tmp_path):
    file = project(HEAD, KERNELS)
    document = cli("sweep", file, "--dry-run", "--format", "json").json
    assert [(cell["name"], cell["status"], cell["verdict"], cell["options"]) for cell in document["cells"]] == [
        (f"nightly/int8-{kernels}", "planned", None, {"kernels": kernels})
        for kernels in ("reference", "builtin", "xnnpack")
    ]
    assert "4 jobs to run" in cli("sweep", file, "--dry-run").out
    assert list(tmp_path.iterdir()) == [project.folder]


def test_a_matrix_is_the_product_of_its_lists_and_later_keys_win(project):
    port = '[[port]]\ntags = "b"\nTop-K = 2\n[port.matrix]\noptions.kernels = ["builtin", "xnnpack"]\nrepeat = [1, 2]'
    (reference,) = plan(project('tags = ["a"]\ntop_k = 3\noptions.threads = 2\n', HEAD, port))
    assert (reference.arguments["top_k"], reference.arguments["tags"]) == (3, ["a"])
    assert [
        tuple(port.arguments[key] for key in ("model", "options", "repeat", "top_k", "tags"))
        for port in reference.ports
    ] == [
        ("float.tflite", {"threads": 2, "kernels": kernels}, repeat, 2, ["a", "b"])
        for kernels in ("builtin", "xnnpack")
        for repeat in (1, 2)
    ]


def test_variables_pair_each_reference_with_its_own_port(project):
    tables = '[reference]\nmodel = "float.{format}"\n[[port]]\nmodel = "int8.{format}"'
    references = plan(project(TOP, 'matrix = { vars.format = ["onnx", "tflite"] }\n', tables))
    assert [(run.arguments["model"], [(p.name, p.runtime) for p in run.ports]) for run in references] == [
        ("float.onnx", [("nightly/float.onnx/int8", "onnxruntime")]),
        ("float.tflite", [("nightly/float.tflite/int8", "litert")]),
    ]


def test_a_port_serves_every_reference_unless_it_names_some(project):
    tables = '[[reference]]\nname = "a"\nmodel = "float.onnx"\n[[reference]]\nname = "b"\nmodel = "int8.onnx"\n'
    ports = '[[port]]\nname = "all"\n[[port]]\nname = "one"\nreference = "b"'
    assert [[port.name for port in run.ports] for run in plan(project(TOP, tables, ports))] == [
        ["a/all"],
        ["b/all", "one"],
    ]


def test_a_matrix_reaches_into_build_stages_and_policies(project):
    (project.folder / "policy.toml").write_text("calibrated = true\n[gates]\nmax_flagged = 3")
    port = """[[port]]
model = "float.onnx"
build = ["optimize", { quantize = { frames = 4 } }]
matrix = { "build.quantize.per-channel" = [true, false], "policy.gates.max_accuracy_drop" = [0.1] }
[[port]]
[[port]]
name = "judged"
policy = { baseline = "float" }"""
    (reference,) = plan(project('policy = "policy.toml"\n', HEAD, port))
    first, second, accepted, last = reference.ports
    assert second.build["stages"] == [{"optimize": {}}, {"quantize": {"frames": 4, "per-channel": False}}]
    assert [rule.key for rule in first.policy.rules] == ["max_flagged", "max_accuracy_drop"]
    assert reference.calibrate is not None
    assert (last.baseline, last.policy.settings.get("calibrated")) == (accepted, None)


def test_only_keeps_matching_ports_and_their_baseline(cli, project):
    file = project(HEAD, KERNELS, '[policy]\nbaseline = "int8-reference"')
    assert list(statuses(xcheck.sweep(file, only="*xnn*", dry_run=True))) == ["int8-reference", "int8-xnnpack"]
    assert "Did you mean int8-builtin?" in cli("sweep", file, "--only", "int8-bultin", status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('preproces = "unit"\n' + PORT, "Did you mean preprocess?"),
        (PORT + 'modle = "x"', "port: The key 'modle' is unknown. Did you mean model?"),
        (HEAD + "[[ports]]", "Did you mean port?"),
        (PORT + 'options = { kernel = "builtin" }', "Did you mean kernels?"),
        (PORT + 'matrix = { "option.kernels" = ["builtin"] }', "Did you mean options?"),
        (PORT + 'matrix = { "options.kernels" = ["builtin", "fast"] }', "not 'fast'"),
        (PORT + "delta = 0.1", "belongs under [policy]"),
        (PORT + "[policy]\ndelat = 0.1", "Did you mean delta?"),
        (PORT + "[policy]\ndelta = -1", "0 or more"),
        (PORT + '[policy]\nbaseline = "flot"', "Did you mean float?"),
        (PORT + '[policy]\nbaseline = "{name}"', "each port itself"),
        (PORT + 'name = "port"\n[policy]\nbaseline = "port"', "could never fail"),
        (PORT + 'postprocess = "hooks.py:clokc"', "Did you mean clock?"),
        (PORT + 'postprocess = "hooks.py"', "hooks.py:function"),
        (PORT + '[slurm]\npartiton = "a"', "Did you mean partition?"),
        (PORT + '[slurm]\nmemory = "lots"', "8G"),
        (PORT + '[slurm]\n"sbatch.comment" = "a\\nb"', "no option of sbatch"),
        (PORT + 'model = "int8.tflit"', "Did you mean int8.tflite?"),
        (PORT + 'data = "imags"', "Did you mean images?"),
        (PORT + 'labels = "absent.txt"', "does not exist"),
        (PORT + 'postprocess = "hook.py:f"', "Did you mean hooks.py?"),
        (PORT + 'preprocess = "unti"', "unit"),
        (PORT + 'runtime = "litrt"', "Did you mean litert?"),
        (PORT + 'python = "absent/python"', "optional = true"),
        (PORT + 'build = "optimise"', "Did you mean optimize?"),
        (PORT + 'build = "fp16"', "reads an ONNX model"),
        (PORT + "build = [1]", "Cannot read the build stage"),
        (PORT + "limit = 0", "1 or more"),
        (PORT + 'limit = "few"', "whole number"),
        (PORT + "limit = [1, 2]", "matrix = { limit = [...] }"),
        (PORT + "top-k = 1\ntop_k = 2", "twice"),
        (PORT + 'name = "a"\n[[port]]\nname = "a"', "twice"),
        (PORT + 'reference = "golden"', "No reference is named"),
        (PORT + 'model = "a\\u0000"', "null character"),
        (PORT + "matrix = {}", "matrix is empty"),
        (PORT + "matrix = { limit = [] }", "matrix is empty"),
        (PORT + "matrix = { limit = 3 }", "must be a list"),
        (PORT + "[port.matrix]\n" + "".join(f"vars.v{n} = [1, 2]\n" for n in range(99)), "limit of 10,000"),
        (f"matrix.limit = {list(range(1, 200))}\n{PORT}matrix.repeat = {list(range(1, 200))}", "limit of 10,000"),
        (PORT + "options" + ".a" * 999 + " = 1", "nested"),
        (PORT + "#" * 2**20, "above the limit"),
        (HEAD, "no [[port]]"),
        ("", "no [reference]"),
        ('[reference]\nmodel = "float.onnx"\n[[port]]', "nothing to run on"),
        (TOP + "[reference]\n[[port]]", "no model"),
        (PORT + "model = ", "not valid TOML"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_before_anything_runs(cli, project, repo, text, message):
    assert message in cli("sweep", project(text), status=2).err
    assert not repo.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--jobs", 0], "1 or more"), (["--retry", "faild"], "failed?"), (["--gpus", 1], "--executor slurm")],
)
def test_bad_options_are_refused(cli, project, arguments, message):
    assert message in cli("sweep", project(PORT), *arguments, status=2).err


def test_a_file_is_no_work_folder(cli, project):
    assert "Name a folder" in cli("sweep", project(PORT), "--work-dir", project.folder / "hooks.py", status=2).err


def test_a_name_that_no_sweep_made_is_not_taken_silently(cli, project, store):
    store("healthy", np.ones((2, 2)))
    assert "replace = true" in cli("sweep", project(HEAD, HEALTHY), status=2).err
    cli("sweep", project(HEAD, HEALTHY, "replace = true"), "--dry-run")


def test_a_stored_baseline_is_not_shadowed_by_the_short_name_of_a_port(project, store):
    stored = store("float", np.ones((2, 2)))
    assert plan(project(PORT, '[policy]\nbaseline = "float"'))[0].ports[0].baseline.id == stored.id


def test_a_sweep_in_which_nothing_can_run_is_no_pass(cli, project):
    file = project('python = "absent/python"\noptional = true\n', PORT)
    assert "unavailable" in cli("sweep", file, status=3).out
    assert 'errors="1"' in cli("sweep", file, "--format", "junit", status=3).out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_give_the_same_plan(project, encoding):
    file = project(HEAD, KERNELS)
    expected = [port.key for port in plan(file)[0].ports]
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert [port.key for port in plan(file)[0].ports] == expected


COMMAND = '[[port]]\nruntime = "command"\ndepends = "vendor.cfg"\noptions.command = "sh run.sh calls.log {input_list}"'


@pytest.mark.parametrize(
    ("changed", "reruns"),
    [
        ("float.onnx", [False, True, False]),
        ("images/blue-circle/0000.png", [True, True, True]),
        ("hooks.py", [False, True, False]),
        ("run.sh", [False, False, True]),
        ("vendor.cfg", [False, False, True]),
        ("calls.log", [False, False, False]),
    ],
)
def test_keys_follow_content_and_not_places_or_dates(project, tmp_path, changed, reruns):
    def keys(folder):
        (reference,) = plan(folder / "nightly.toml")
        return [run.key for run in (reference, *reference.ports)]

    project(HEAD, HEALTHY, 'postprocess = "hooks.py:clock"\n', COMMAND)
    for name in ("run.sh", "vendor.cfg", "calls.log"):
        (project.folder / name).write_text("first")
    before = keys(project.folder)
    moved = shutil.copytree(project.folder, tmp_path / "moved", copy_function=shutil.copy)
    assert keys(moved) == before
    stat, data = (moved / changed).stat(), (moved / changed).read_bytes()
    (moved / changed).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(moved / changed, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert [old != new for old, new in zip(before, keys(moved))] == reruns


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ('postprocess = "my tools/main.py:main"', "my tools/helpers/deep.py"),
        ("options.command = \"python 'my tools/main.py' {input_list}\"", "my tools/helpers/deep.py"),
        ("options.command = \"sh -c 'true&&vendor-run {input_list}'\"", "bin/vendor-run"),
        ('options = { cwd = "my tools", command = "python -m main {input_list}" }', "my tools/helpers/deep.py"),
        ('options = { push = "bin", command = "sh bin/go {input_list}" }', "bin/vendor-run"),
        ('options.command = "vendor-run --net=int8.onnx {input_list}"', "int8.onnx"),
    ],
)
def test_a_cell_runs_again_when_code_that_it_reaches_changes(project, monkeypatch, line, changed):
    sources = {"my tools/main.py": "from helpers import first\ndef main(x): ...", "my tools/helpers/deep.py": ""}
    sources |= {"my tools/helpers/first.py": "from . import deep, first", "bin/vendor-run": "", "my tools/idle.py": ""}
    for name, text in sources.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(text)
    (project.folder / "bin/vendor-run").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder / "bin"), prepend=os.pathsep)
    file = project(PORT, 'runtime = "command"\n' * line.startswith("options"), line)

    def key_after_editing(name):
        with (project.folder / name).open("ab") as edited:
            edited.write(b"\n")
        return plan(file)[0].ports[0].key

    assert key_after_editing("my tools/idle.py") == key_after_editing("my tools/idle.py") != key_after_editing(changed)


def test_large_files_are_read_again_only_once_touched(monkeypatch):
    def digest():
        return content.Contents(BuildCache(), Path.cwd()).of_path("large.bin", "The model")

    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    Path("large.bin").write_bytes(bytes(2**22))
    first = digest()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "file_hash", lambda *_: pytest.fail("read again"))
        assert digest() == first
    Path("large.bin").write_bytes(bytes(2**22) + b"x")
    assert digest() != first


def test_a_command_chooses_its_runtime_as_in_run(project):
    port = 'options = { command = "true {input_list} {output_dir}" }\n'
    (reference,) = plan(
        project(PORT, port, "[[port]]\nname = 'built'\nmodel = 'float.onnx'\nbuild = 'optimize'\n", port)
    )
    assert [port.runtime for port in reference.ports] == ["command", "command"]


def test_resources_become_options_of_sbatch():
    given = {"memory": "8 gb", "time": 90, "gpus": "a100:2", "sbatch.mail_type": "END", "sbatch.requeue": True}
    expected = {"mem": "8G", "time": "90", "gpus-per-node": "a100:2", "mail-type": "END", "requeue": True}
    assert check_resources(given) == expected


KEYS = "model name data tags options options.threads build build.quantize build.quantize.frames policy policy.delta "
KEYS += "policy.baseline vars vars.x slurm optional depends reference like python timeout script_args matrix.name "
KEYS += "matrix.build matrix.options matrix.vars matrix.policy matrix.tags matrix.model matrix runtime task classes"
VALUES = ['""', '"{x}"', '"float.onnx"', '"."', "0", "-1.5", "nan", "true", "2020-01-01", "[]", "[[]]", "[{}]", "{}"]
VALUES += ['["a=b"]', "{ a = { b = [] } }", '[{ "" = 1 }]', '"quantize"', f'"{"x" * 300}"']
LINES = st.dictionaries(st.sampled_from(KEYS.split()), st.sampled_from(VALUES), max_size=1)


@pytest.fixture(scope="module")
def lasting_project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("fuzz"))


@given(top=LINES, port=LINES)
def test_any_file_gives_a_plan_or_a_message(lasting_project, top, port):
    top, port = ("".join(f"{key} = {value}\n" for key, value in lines.items()) for lines in (top, port))
    with contextlib.suppress(xcheck.InputError):
        result = xcheck.sweep(lasting_project(top, PORT, port), dry_run=True)
        assert xcheck.render(result, "json").startswith("{")
        assert "to run" in str(result)
