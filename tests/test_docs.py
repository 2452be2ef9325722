"""Runs the manual's examples, and holds the manual to the commands that exist."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import xcheck
from xcheck.cli.main import cli as group

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
COMMANDS = {name: group.get_command(None, name) for name in group.list_commands(None)}
TUTORIAL_STATUSES = [0, 0, 0, 0, 0, 1, 0, 0, 0, 0]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    xcheck.demo(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if {"sh", "python"} & dict(blocks(p)).keys()], ids=lambda p: p.name)
def test_the_examples_run(page, demo_folder, cli, tmp_path):
    """`sh` and `python` blocks run in order in the demo's folder. A block that starts `# NAME.EXT` is that file."""
    shutil.copytree(demo_folder, tmp_path, dirs_exist_ok=True)
    statuses, namespace = [], {"__name__": "__main__"}
    for language, text in blocks(page):
        if file := re.match(r"# ([\w./-]+\.\w+)\n", text):
            Path(file[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "sh":
            for line in filter(None, text.replace("\\\n", " ").splitlines()):
                statuses.append(run_line(line, cli))
    assert page.name != "tutorial.md" or statuses == TUTORIAL_STATUSES


def run_line(line, cli):
    if line.startswith("xcheck ") and not re.search(r"[|>&$*;]", line):
        outcome = cli(*shlex.split(line, comments=True)[1:], status=None)
        assert outcome.status in (0, 1, 3), f"{line}\n{outcome.err}"
        return outcome.status
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    finished = subprocess.run(["bash", "-c", line], env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert finished.returncode in ((0, 1, 3) if "xcheck " in line else (0,)), f"{line}\n{finished.stderr}"
    return finished.returncode


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_documented_with_all_its_options(name):
    assert f"`xcheck {name}`" in (ROOT / "docs/reference.md").read_text()
    assert f"xcheck {name}" in COMMANDS[name].help, "--help needs an example"
    assert callable(getattr(xcheck, "import_results" if name == "import" else name))
    options = [option for option in COMMANDS[name].params if isinstance(option, click.Option) and not option.hidden]
    assert [
        option.opts for option in options if not any(flag in MANUAL for flag in option.opts + option.secondary_opts)
    ] == []


def test_each_public_name_loads_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in [*xcheck.__all__, "list"] if not getattr(xcheck, name) or f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
