"""`list --where` and `--sort` against the same questions asked in Python, and the views against `list`."""

import operator

import numpy as np
import pytest
import sqlite_utils
from hypothesis import given
from hypothesis import strategies as st

import xcheck

RELATIONS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt}
SDKS = ["2.2", "2.3", "it's", "10"]


@pytest.fixture(scope="module")
def filled(tmp_path_factory, models, drawings):
    repo = tmp_path_factory.mktemp("list") / "xcheck.db"
    for number in range(12):
        meta = {"sdk": SDKS[number % 4], "build": number * 7} if number else {}
        with xcheck.record(f"port-{number % 5}", replace=True, meta=meta, tags=f"t{number % 3},all", repo=repo) as log:
            for frame in range(10):
                log.log(frame, np.eye(3)[frame % 3], label=frame % 3 if frame < number else 2, latency_ms=12.0 - number)
    options = {"kernels": "builtin", "threads": 1}
    xcheck.run(models["int8.tflite"], drawings, preprocess="unit", limit=3, options=options, name="int8", repo=repo)
    return repo, list(xcheck.list(repo=repo))


def condition(field, read, values):
    """The text, and its answer for an experiment: None where a value is missing."""

    def build(relation, value):
        literal = "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else repr(value)
        return (
            f"{field} {relation} {literal}",
            lambda e: None if read(e) is None else RELATIONS[relation](read(e), value),
        )

    return st.builds(build, st.sampled_from(list(RELATIONS)), values)


def joined(word, left, right):
    def answer(experiment):
        both, decisive = (left[1](experiment), right[1](experiment)), word == "or"
        return decisive if decisive in both else None if None in both else not decisive

    return f"({left[0]} {word} {right[0]})", answer


def negated(inner):
    return f"NOT {inner[0]}", lambda e: None if inner[1](e) is None else not inner[1](e)


EXPRESSIONS = st.recursive(
    condition("top1", lambda e: e.accuracy.top1, st.sampled_from([0.3, 0.65, 1]))
    | condition("latency_ms", lambda e: e.latency_ms.p50, st.integers(-1, 12))
    | condition("meta.sdk", lambda e: e.meta.get("sdk"), st.sampled_from(SDKS))
    | condition("meta.build", lambda e: e.meta.get("build") and int(e.meta["build"]), st.integers(0, 80))
    | condition("name", lambda e: e.name, st.sampled_from(["port-1", "x' OR '1' = '1", "; --"])),
    lambda inner: st.builds(joined, st.sampled_from(["and", "or"]), inner, inner) | st.builds(negated, inner),
    max_leaves=6,
)


@given(EXPRESSIONS)
def test_any_expression_selects_what_python_does(filled, expression):
    (repo, everything), (text, answer) = filled, expression
    assert [e.id for e in xcheck.list(where=text, repo=repo)] == [e.id for e in everything if answer(e)]


@given(st.lists(st.sampled_from([*"()',=<-%;\"\0é1. ", "top1", "meta.a", "tag", " in ", " not ", " or ", " is null"])))
def test_any_text_is_an_expression_or_is_refused_at_a_column(filled, parts):
    for option in ("where", "sort"):
        try:
            xcheck.list(repo=filled[0], **{option: "".join(parts)})
        except xcheck.InputError as error:
            assert str(error).startswith(f"--{option}, column ")


@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("meta.build = 7 or meta.build = 14 and meta.sdk = '10'", [1]),
        ("meta.sdk in ('2.2', 10) and not top1 >= 70%", [3, 4]),
        ("meta.sdk > 3", [3, 7, 11]),
        ("meta.sdk not like '2._' and meta.build not in (14, 21, 42)", [7, 10, 11]),
        ("meta.sdk is null", [0, 12]),
        ("series = 'port-1' and name is not null", [11]),
        ("tag = 't1' and tag = 'all' and created > '2020'", [1, 4, 7, 10]),
        ("tag != 'all'", [12]),
        ("options.kernels = 'builtin' and options.threads < 2 and options.threads = '1'", [12]),
        ("MODEL = 'int8.tflite' AND precision = 'int8' AND runtime = 'litert' AND size > 1e3", [12]),
        ("status = 'complete' and score = 0.9", [8, 9]),
        ("map > 0", []),
    ],
)
def test_examples(filled, text, places):
    repo, everything = filled
    assert list(xcheck.list(where=text, repo=repo)) == [everything[place] for place in places]


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("top1 < 0.7 and", 15, "expected a field"),
        ("tpo1 < 0.7", 1, "Did you mean top1?"),
        ("top1 < 'high'", 8, "top1 is a number"),
        ("runtime = litert", 11, "single quotes"),
        ('runtime = "litert"', 11, "single quotes"),
        ("name = 'open", 8, "no closing quote"),
        ("(top1 < 1", 10, "expected `)`"),
        ("top1 < 1; DROP TABLE tags", 9, "Found ;"),
        ("(" * 50, 14, "nested"),
    ],
)
def test_a_wrong_expression_points_at_its_column(cli, text, column, words):
    message, line, caret = cli("list", "--where", text, status=2).err.splitlines()
    assert f"--where, column {column}:" in message and words in message
    assert (line, caret) == (f"  {text}", " " * (column + 1) + "^")


def test_the_largest_expressions_fit_sqlite(filled):
    deep = "(meta.a = 1 or options.b in (1, 'x') and " * 12 + "options.c = 1" + ")" * 12
    for text in (deep, " or ".join(["meta.a = 1"] * 249)):
        assert not len(xcheck.list(where=text, repo=filled[0]))


def test_sorting(filled):
    repo, everything = filled
    assert [e.meta.get("build") for e in xcheck.list(sort="-meta.build", repo=repo)] == [
        *(str(7 * number) for number in range(11, 0, -1)),
        *(None, None),
    ]
    expected = sorted((e for e in everything if "all" in e.tags), key=lambda e: (e.series, -e.accuracy.top1))
    assert list(xcheck.list("all", sort="series, top1 desc", limit=7, repo=repo)) == expected[:7]


def test_only_the_settings_that_differ(filled, cli):
    table = cli("list", "--where", "series = 'port-1'", "--differing", "--repo", filled[0]).out
    assert table.split()[:5] == ["name", "id", "meta.build", "meta.sdk", "top-1"]


def test_the_views_give_the_rows_of_list(filled):
    database, frame = sqlite_utils.Database(filled[0]), xcheck.list(repo=filled[0]).to_dataframe()
    rows = xcheck.list(repo=filled[0]).to_rows()
    listed = list(database["listing"].rows)
    assert list(listed[0]) == list(frame.columns[: len(listed[0])])
    assert listed == [{key: row[key] for key in listed[0]} for row in rows]
    for group in ("meta", "options"):
        stored = {(row["experiment_id"], f"{group}.{row['key']}"): row["value"] for row in database[group].rows}
        assert stored == {(row["id"], key): row[key] for row in rows for key in row if key.startswith(f"{group}.")}
    scores = {(row["experiment_id"], row["metric"]): row["value"] for row in database["metrics"].rows}
    assert scores == {(each.id, name): value for each in filled[1] for name, value in each.metrics.items()}
    database.close()
