"""Vela's and RKNN's tables, and TFLite Micro's profiler."""

import csv
import random
import shutil
from pathlib import Path

import pytest

import xcheck
from tests.importers.profiles.helpers import imported, named, ops_of

OLD_VELA = """TFLite_operator,NNG Operator,SRAM Usage,Peak%,Op Cycles,Network%,NPU,MAC Count,Network%,Util%,Name
CONV_2D,Conv2DBias,100,50.0,700.0,70.0,700.0,900,90.0,3.9,first
TFLite_operator,NNG Operator,SRAM Usage,Peak%,Op Cycles,Network%,NPU,MAC Count,Network%,Util%,Name
MAX_POOL_2D,MaxPool,200,100.0,300.0,30.0,100.0,100,10.0,0.9,second
"""
OLD_VELA_LOG = """Performance for NPU Subgraph main_split_1
TFLite_operator      NNG Operator          Op Cycles Network%  Util% Name
-------------------- -------------------- ---------- -------- ------ --------------------
RESIZE_NEAREST_NEIGHBOR AvgPool                  700   100.00   3.90 up sample

Network summary for model
CPU operators = 2 (66.7%)
   CPU: Custom = boxes (inputs [[1, 4]], outputs [[1, 4]])
NPU operators = 1 (33.3%)
"""
RKNN_BOARD = """ID   OpType   DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) Time(us) MacUsage(%) WorkLoad(0/1/2) RW(KB) FullName
------------------------------------------------
1    InputOperator  UINT8 CPU  \\          (1,3,8,8)   0/0/0        4                      0.0%/0.0%/0.0%    0    InputOperator:images
2    ConvRelu       UINT8 NPU  (1,3,8,8),(4,3,3,3),...  (1,4,8,8)  10/80/80  {}  2.41/0.00/0.00  100.0%/0.0%/0.0%  12  Conv:/stem/Conv#2
3    Mul            INT8  NPU  (1,4,8,8),(1)  (1,4,8,8)  0/0/0     7                      100.0%/0.0%/0.0%  1
4    OutputOperator INT8  CPU  (1,4,8,8)  \\           0/0/0        9            \\         0.0%/0.0%/0.0%    1    OutputOperator:374
Total Operator Elapsed Per Frame Time(us): 0
OpType   CallNumber   CPUTime(us)  GPUTime(us)  NPUTime(us)  TotalTime(us)  TimeRatio(%)
ConvRelu 1            0            0            50           50             71.43%
"""  # noqa: E501
OLD_RKNN_CSV = r"""ID,OpType,DataType,Target,InputShape,OutputShape,DDR Cycles,NPU Cycles,Total Cycles,Time(us),WorkLoad(0/1/2)-ImproveTherical,RW(KB),FullName
1,Conv,INT8,NPU,"(1,3,8,8),(4,3,3,3)","(1,4,8,8)",90,10,90,{},100.0%/0.0%/0.0% - Up:0.0%,543.75,Conv:conv 1
2,Pow,FLOAT16,CPU,"(1,4,8,8)","(1,4,8,8)",0,0,0,{},0.0%/0.0%/0.0% - Up:0.0%,1.00,Pow:7
3,OutputOperator,FLOAT16,CPU,"(1,4,8,8)",\,0,0,0,0,0.0%/0.0%/0.0% - Up:0.0%,1.00,OutputOperator:y
"""  # noqa: E501
OPS = [("CONV_2D", 249000), ("CONV_2D", 51000), ("SOFTMAX", 160)]


def verdict(report):
    return xcheck.profile(report.experiment, no_fallback=True).verdict


def total(report):
    return report.totals[0].statistics.avg


def took(ops, prefix=""):
    return "".join(f"{prefix}{tag} took {ticks} ticks ({ticks // 25000} ms).\n" for tag, ticks in ops)


def listed(ops, prefix=""):
    return '"Event","Tag","Ticks"\n' + "".join(f"{prefix}{n},{tag},{ticks}\n" for n, (tag, ticks) in enumerate(ops))


@pytest.fixture
def real(shared):
    return lambda name: xcheck.profile(xcheck.import_results(shared / "results" / name))


def test_velas_layers_add_up_to_its_summary(real, shared, cli):
    layers, summary = real("vela/resnet8_per-layer.csv"), real("vela/resnet8_summary.csv")
    (row,) = csv.DictReader((shared / "results/vela/resnet8_summary.csv").read_text().splitlines())
    assert total(layers) == total(summary) == int(row["cycles_total"])
    assert ops_of(layers)[0].op_types == ("Conv2D", "Relu")
    assert (verdict(layers), verdict(summary)) == ("pass", "inconclusive")
    assert "50.6 KiB of SRAM, 77.4 KiB of off-chip flash" in " ".join(summary.notes)
    assert total(xcheck.profile(layers.experiment, clock_mhz=500)) == pytest.approx(float(row["inference_time"]) * 1e6)
    assert "an estimated 201,747 cycles" in cli("profile", layers.experiment).out


def test_velas_folder_gives_layers_and_memory(shared):
    Path("output").mkdir()
    for file in (shared / "results/vela").glob("resnet8*"):
        shutil.copy(file, "output")
    report = xcheck.profile(xcheck.import_results("output"), no_fallback=True)
    assert (report.verdict, len(report.notes)) == ("pass", 2)
    with pytest.raises(xcheck.InputError, match="several models"):
        xcheck.import_results(shared / "results/vela")


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("vela/ssd_per-layer.csv", 1, "Custom"),
        ("vela/kws_per-layer.csv", 13, "Softmax"),
        ("vela/kws_all_cpu_log.txt", 13, "Softmax"),
        ("rknn/resnet8_layer_table.txt", 1, "Reshape"),
    ],
)
def test_ops_that_a_compiler_leaves_on_the_cpu_fail_the_gate(real, cli, name, count, last):
    report = real(name)
    assert (report.estimated, len(report.fallbacks), report.fallbacks[-1].op_type) == (True, count, last)
    cli("profile", report.experiment, "--no-fallback", status=1)
    assert "estimated" in cli("profile", report.experiment, report.experiment, "--format", "html").out


@pytest.mark.parametrize(
    ("name", "kept"),
    [("vela/ssd_per-layer.csv", 60), ("vela/kws_all_cpu_log.txt", 80), ("rknn/resnet8_layer_table.txt", 20)],
)
def test_a_table_that_lost_its_last_lines_is_refused(shared, name, kept):
    lines = (shared / "results" / name).read_text().splitlines(keepends=True)
    with pytest.raises(xcheck.InputError, match="cut or corrupt"):
        imported("".join(lines[:kept]))


def test_velas_older_table_cannot_clear_fallbacks_but_its_log_counts_them():
    table, log = imported(OLD_VELA, "table"), imported(OLD_VELA_LOG, "log")
    assert (total(table), table.fallbacks, verdict(table)) == (1000, None, "inconclusive")
    assert (named(log, "up sample").avg, [op.name for op in log.fallbacks]) == (700, ["boxes", "unnamed"])


def test_rknns_estimate_is_the_total_of_each_layer(real):
    report = real("rknn/resnet8_layer_table.txt")
    assert total(report) == 3 * 9216 + 3 * 2304 + 1418 + 1321 + 801 + 784 + 2 * 64
    assert "no estimate for 3 ops" in report.notes[0]


def test_rknns_tables_from_a_board_are_samples_and_its_edges_are_no_fallbacks():
    report = imported(RKNN_BOARD.format(50) + RKNN_BOARD.format(70))
    convolution = named(report, "stem")
    assert (convolution.min, convolution.max, convolution.unit, convolution.aliases) == (50, 70, "us", ("/stem/Conv",))
    assert (total(report), named(report, "Mul 3").avg, report.estimated, verdict(report)) == (80, 7, False, "pass")


@pytest.mark.parametrize(("times", "expected"), [((40, 2), (42, "us", False)), ((0, 0), (90, "cycles", True))])
def test_rknns_older_columns(times, expected):
    report = imported(OLD_RKNN_CSV.format(*times), suffix=".csv")
    assert (total(report), report.totals[0].unit, report.estimated) == expected
    assert ([op.name for op in report.ops[:2]], len(report.fallbacks)) == (["conv 1", "7"], 1)


def test_a_row_that_rknns_table_lost_could_be_a_fallback():
    with pytest.raises(xcheck.InputError, match="is layer 4, and the one before it is layer 2"):
        imported(RKNN_BOARD.format(50).replace("3    Mul", "3 \n Mul"))


@pytest.mark.parametrize("prefix", ["", "[00:00:01.250,000] <inf> app: ", "\x1b[0;32mI (315) tflm: "])
@pytest.mark.parametrize("form", [took, listed])
def test_micro_profilers_inferences_are_samples(form, prefix):
    slower = [(tag, 2 * ticks) for tag, ticks in OPS]
    report = imported(f"boot\n{form(OPS, prefix)}done\n{form(slower, prefix)}")
    assert [(op.op_types[0], op.min, op.max) for op in report.ops] == [(tag, n, 2 * n) for tag, n in OPS]
    assert (report.source, report.estimated, verdict(report)) == ("tflm-profile", False, "inconclusive")


def test_micro_profilers_sums_by_tag_count_only_where_there_is_nothing_else():
    heading = '"Unique Tag","Total ticks across all events with that tag."\n'
    loading = heading + 'tflite::MicroInterpreter::AllocateTensors, 900\n"total number of ticks", 900\n'
    sums = heading + "CONV_2D, 300000\nSOFTMAX, 160\ntotal number of ticks, 300160\narena, 5000\n"
    alone, beside = imported(loading + sums, "alone"), imported(loading + took(OPS) + sums, "beside")
    assert (len(alone.ops), len(beside.ops), total(alone), total(beside)) == (2, 3, 300160, 300160)


@pytest.mark.parametrize(
    ("text", "options", "ops", "count"),
    [
        (took(OPS * 3), {}, 3, 3),
        (took([("FULLY_CONNECTED", 9)] * 4), {}, 4, 1),
        (took([("FULLY_CONNECTED", 9)] * 4), {"ops": 2}, 2, 2),
        ("-\n".join(took(OPS * n) for n in (1, 2, 3)), {}, 3, 3),
        ("-\n".join(map(took, (OPS[1:], OPS, OPS, OPS[:1]))), {}, 3, 2),
        (took([("WHILE", 300200), *OPS]) + "Run(1) took 300300 ticks (12 ms)", {}, 3, 1),
    ],
    ids=["unbroken", "dense", "declared", "never cleared", "partial", "enclosing"],
)
def test_where_an_inference_ends(text, options, ops, count):
    assert [op.count for op in ops_of(imported(text, options=options))] == [count] * ops


def test_ticks_are_time_only_when_declared():
    assert "from 24.9 to 25.5 MHz" in imported(took(OPS), "ticks").notes[0]
    report = imported(took(OPS), options={"tick": "ns"})
    assert (total(report), report.totals[0].unit) == (pytest.approx(300.16), "us")


def test_ops_beside_an_npus_are_fallbacks():
    assert verdict(imported(took([("ethos-u", 900)]), "whole")) == "pass"
    assert [op.op_type for op in imported(took([("ethos-u", 900), OPS[2]])).fallbacks] == ["SOFTMAX"]


def test_a_capture_with_results_and_ticks_is_read_for_its_results():
    Path("uart.log").write_text(took(OPS) + "m-results-[0.1,0.9]\n")
    assert xcheck.import_results("uart.log").frames == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (took([("ADD", 0)]), "GetCurrentTimeTicks"),
        (took([("ADD", 2**32 - 1)]), "never ended"),
        (took(OPS) + "CONV_2D took 12", "line 4 is cut short"),
        (took(OPS[:2]) + "wifi up\n" + took(OPS[2:]), "-o ops=N"),
        (listed([]), "holds no op"),
    ],
)
def test_micro_profilers_bad_logs(text, cause):
    with pytest.raises(xcheck.InputError, match=cause):
        imported(text)


def test_text_and_csv_of_any_inferences_give_their_mean():
    chance = random.Random(0)
    for number in range(5):
        tags = [*chance.choices(["ADD", "CONV_2D", "SignalWindow"], k=chance.randint(1, 9)), "SOFTMAX"]
        runs = [[(tag, chance.randrange(1, 10**7)) for tag in tags] for _ in range(chance.randint(1, 4))]
        for form in (took, listed):
            report = imported("".join(map(form, runs)), f"{form.__name__}{number}")
            assert total(report) == pytest.approx(sum(ticks for run in runs for _, ticks in run) / len(runs))
