import csv
import io
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import xcheck

HOSTILE = '=cmd|<b>*x*</b> [a](b) `c` "q",\x1b[2J\r\nz'


@pytest.fixture
def result():
    for name, scores in (("<a>", [0.9, 0.1]), ("b&|", [0.2, 0.8])):
        with xcheck.record(name) as recorder:
            recorder.log(HOSTILE, scores)
    return xcheck.compare("<a>", "b&|")


def test_the_terminal_gets_no_control_characters(result):
    assert "\x1b" not in str(result) and "\r" not in str(result)
    assert "\\x1b[2J\\r\\nz" in str(result)


def test_markdown_keeps_text_as_text(result):
    page = MarkdownIt("commonmark").enable("table").render(xcheck.render(result, "markdown"))
    assert "=cmd|&lt;b&gt;*x*&lt;/b&gt; [a](b) `c`" in page
    assert "<h2>FAIL" in page and "<b>" not in page and "<a" not in page


def test_csv_holds_no_formula(result):
    [row] = csv.DictReader(io.StringIO(xcheck.render(result, "csv"), newline=""))
    assert (row["frame"], row["kinds"], row["b_class_1"]) == (
        "'" + HOSTILE.replace("\x1b", r"\u001b"),
        "top1 delta",
        "1",
    )


def test_junit_is_well_formed_and_never_green_unless_it_passes(result):
    def problems(comparison):
        suite = ElementTree.fromstring(xcheck.render(comparison, "junit")).find("testsuite")
        return int(suite.get("failures")), int(suite.get("errors"))

    assert problems(result) == (2, 0)
    assert problems(xcheck.compare("<a>", "<a>", atol=1)) == (0, 1)
    assert problems(xcheck.compare("<a>", "<a>")) == (0, 0)


def test_output_follows_its_suffix_and_never_overwrites_the_repo(result, cli, repo):
    assert cli("compare", "<a>", "b&|", "--output", "out/report.xml", status=1).out == ""
    assert ElementTree.parse("out/report.xml").getroot().tag == "testsuites"
    assert "is the repo" in cli("list", "--output", repo, status=2).err
    assert len(xcheck.list()) == 2
