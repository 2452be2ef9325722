"""Forms of each format that the real samples do not show, and bad input."""

import dataclasses
import json
from pathlib import Path

import pytest

import xcheck
from tests.importers.profiles.helpers import etdump, imported, named, ops_of, trace, trace_events
from xcheck.formats import onnxruntime_trace
from xcheck.store.repo import Repo

NEW_TFLITE_CSV = """Operator-wise Profiling Info for Regular Benchmark Runs:
Primary graph (name: main) profile:
============================== Run Order ==============================
node type, first, avg_ms, %, cdf%, mem KB, times called, name
TfLiteXNNPackDelegate, 2.1, 2, 66%, 66%, 0, 1, [a\t b]:7
WHILE, 1, 0.5, 34%, 100%, 0, 2, [loop]:5

Timings (microseconds): count=10 first=3100 curr=3000 min=2900 max=3100 avg=3000 std=40
Subgraph (index: 1, name: body) profile:
============================== Run Order ==============================
node type, first, avg_ms, %, cdf%, mem KB, times called, name
ADD, 0.1, 0.1, 100%, 100%, 0, 8, [sum]:0

Subgraph (index: 1, name: body) Timings (microseconds): count=10 curr=800(all same)
Delegate internal:
============================== Run Order ==============================
node type, first, avg_ms, %, cdf%, mem KB, times called, name
Convolution (NHWC, F32) IGEMM, 2, 1.9, 100%, 100%, 0, 1, Delegate/Convolution (NHWC\t F32) IGEMM:0

Timings (microseconds): count=10 curr=1900(all same)
"""
OLD_ARMNN = b"""Info: ArmNN v20190200
{"ArmNN": {"inference_measurements": {"raw": [100.0], "unit": "us", "layer_measurements": {"raw": [99.0], "unit": "us",
"NeonConvolution2dWorkload_Execute": {"raw": [60.0], "unit": "us",
"NeonKernelTimer/0: \xff\xfe": {"raw": [55.0], "unit": "us"}},
"NeonConvolution2dWorkload_Execute": {"raw": [0.03], "unit": "ms"},
"RefSoftmaxWorkload_Execute": {"raw": [5.0], "unit": "us"}}}}}
Info: done
"""
QNN_VIEWER = """Log File Created: today
Backend version: 2.2

Msg Timestamp, Message, Time, Unit of Measurement, Timing Source, Event Level, Event Identifier
0, INIT, 5000, US, NETRUN, ROOT, null
0, INIT, 4000, US, BACKEND, ROOT, QNN (load binary) time
1, EXECUTE, 900, US, NETRUN, ROOT, Graph 0: model
1, EXECUTE, 4, COUNT, BACKEND, ROOT, Number of HVX threads used
1, EXECUTE, 1000, CYCLES, BACKEND, ROOT, Accelerator (execute) time (cycles)
1, EXECUTE, 700, CYCLES, BACKEND, SUB-EVENT, _conv1_Conv:OpId_17 (cycles)
1, EXECUTE, 200, CYCLES, BACKEND, SUB-EVENT, _Softmax:OpId_127 (cycles)
2, DE-INIT, 77, US, NETRUN, ROOT, null
3, EXECUTE IPS, 1111.1, INF/SEC, NETRUN, ROOT, IPS
"""
QNN_BLOCK = [
    ("aten_convolution_default:OpId_23 (cycles)", 0, 0, 12768, True),
    ("RPC (execute) time (us)", 0, 0, 900, True),
    ("Number of HVX threads used (count)", 0, 0, 4, True),
    ("DELEGATE_CALL", 0, 1000, 1_001_000),
    ("OPERATOR_CALL", 1, 1_001_000, 1_003_000),
    ("Method::execute", -1, 0, 1_004_000),
]


def test_tflite_subgraphs_and_delegate_insides_are_not_counted_twice():
    report = imported(NEW_TFLITE_CSV)
    assert {op.op_types[0]: op.avg for op in ops_of(report)} == {"WHILE": 1000, "Convolution (NHWC, F32) IGEMM": 1900}
    assert (named(report, "[sum]").role, named(report, "[a, b]").role) == ("detail", "enclosing")
    assert report.totals[0].unaccounted == 100
    assert [op.op_type for op in report.fallbacks] == ["WHILE"]


@pytest.mark.parametrize("prefix", ["INFO: ", "03-14 10:00:00.123  4242  4242 I tflite  : "])
def test_tflite_log_prefixes_are_ignored(prefix):
    logged = "".join(prefix + line for line in NEW_TFLITE_CSV.splitlines(keepends=True))
    assert imported(logged).ops == imported(NEW_TFLITE_CSV, "plain").ops


def test_tflite_csv_with_every_cell_quoted():
    quoted = "\n".join('"' + line.replace(",", '","') + '"' for line in NEW_TFLITE_CSV.splitlines() if line)
    assert [op.avg for op in imported(quoted).ops] == [3000, 2000, 1000, 800, 1900]


def test_old_armnn_keeps_layers_of_one_name_and_does_not_add_kernels():
    report = imported(OLD_ARMNN)
    assert [(op.avg, op.backend) for op in ops_of(report)] == [(60, "CpuAcc"), (30, "CpuAcc"), (5, "CpuRef")]
    assert (report.totals[0].unaccounted, [op.op_type for op in report.fallbacks]) == (5, ["Softmax"])


def test_qnn_profile_viewer():
    report = imported(QNN_VIEWER)
    assert [(t.unit, t.statistics.avg, t.unaccounted) for t in report.totals] == [
        ("us", 900, None),
        ("cycles", 1000, 100),
    ]
    assert [(op.op_types, op.share) for op in ops_of(report)] == [(("Conv",), 0.7), (("Softmax",), 0.2)]
    assert report.load_us == 5000


@pytest.mark.parametrize("size_prefixed", [True, False])
def test_etdump_of_qualcomms_back_end(size_prefixed):
    report = imported(etdump([QNN_BLOCK] * 2, size_prefixed))
    assert [(op.avg, op.unit, op.count) for op in ops_of(report)] == [(12768, "cycles", 2), (2, "us", 2)]
    assert (named(report, "RPC").avg, named(report, "RPC").role) == (900, "detail")
    assert (report.totals[0].unaccounted, len(report.fallbacks)) == (2, 1)


def test_etdump_with_a_clock_that_counts_cycles():
    call = named(imported(etdump([QNN_BLOCK]), options={"tick": "cycles"}), "DELEGATE_CALL")
    assert (call.avg, call.unit) == (1_000_000, "cycles")


def test_inspectors_scaling_of_cycles_is_undone():
    report = imported(
        "\tevent_block_name\tevent_name\tavg (ms)\tmin (ms)\tmax (ms)\top_types\tis_delegated_op\n"
        "0\tExecute\tconv:OpId_23 (cycles)\t0.012768\t0.012768\t0.012768\t[]\tTrue\n"
        "1\tExecute\tMethod::execute\t1.2\t1.2\t1.2\t[]\tFalse\n"
    )
    assert [(op.avg, op.unit, op.p50) for op in report.ops] == [(12768, "cycles", None), (1200, "us", None)]
    assert "1,000,000" in report.notes[0]


def test_trtexec_names_are_not_escaped_and_time_is_per_iteration():
    layer = '{ "name" : "a "b" \\ c", "timeMs" : 50, "averageMs" : 0.5, "percentage" : 100 }'
    (op,) = imported(f'[\n  {{ "count" : 100 }}\n, {layer}\n]').ops
    assert (op.name, op.avg, op.p50, op.count) == ('a "b" \\ c', 500, None, 100)


def test_openvino_requests_are_averaged_and_decimal_commas_read():
    table = "layerName;execStatus;layerType;realTime (ms)\nconv;EXECUTED;Convolution;{0}\nTotal;;;{0}\n\n"
    report = imported(table.format("0,010") + table.format("0.030"))
    assert [op.avg for op in report.ops] == pytest.approx([20, 20])


def test_nodes_of_a_loop_are_within_it():
    def node(name, start, duration):
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": name}}

    run = {"cat": "Session", "name": "model_run", "ts": 0, "dur": 50}
    report = imported(
        json.dumps([node("Relu", 1, 5), node("Add", 11, 8), node("Add", 20, 9), node("Loop", 10, 30), run])
    )
    assert [(op.name, op.avg, op.parent) for op in ops_of(report)] == [("Relu", 5, "model_run"), ("Add", 17, "Loop")]


def test_warm_up_can_be_skipped():
    text = trace({"conv": ("Conv", [900, 10, 20])})
    assert named(imported(text, options={"skip": 1}), "conv").avg == 15
    with pytest.raises(xcheck.InputError, match="leaves none"):
        imported(text, "other", options={"skip": 3})


def test_statistics_cover_all_samples_though_few_are_stored(repo):
    op = named(imported(trace({"conv": ("Conv", [*[10] * 5001, 10**6, *[10] * 4998])})), "conv")
    assert (op.count, op.max, op.avg) == (10_000, 10**6, pytest.approx(109.999))


def test_a_trace_at_its_cap_is_refused(monkeypatch):
    monkeypatch.setattr(onnxruntime_trace, "EVENT_CAP", 7)
    with pytest.raises(xcheck.InputError, match="cap of 7 events"):
        imported(trace({"conv": ("Conv", [1, 2, 3])}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(trace_events({"conv": ("Conv", [1, 2])})[:-1]), "middle of an inference"),
        (json.dumps(trace_events({"conv": ("Conv", [1, 2])})[:1]), "no node"),
        (trace({"conv": ("Conv", [-1])}), "event 2"),
        ("Running benchmark for at least 50 iterations\ncount=50 avg=9", "--enable_op_profiling"),
        (NEW_TFLITE_CSV.replace("times called, name", "name, times called"), "not the header"),
        (NEW_TFLITE_CSV * 2, "2 benchmarks"),
        (NEW_TFLITE_CSV.replace("2.1, 2,", "2.1, nan,"), "line 5"),
        (QNN_VIEWER.replace("SUB-EVENT", "ROOT"), "--profiling_level detailed"),
        (QNN_VIEWER.replace(" 700,", ' "1,700",'), "'1,700'"),
        ('{"ArmNN": {"inference_measurements": {"raw": [1], "unit": "us"}}}', "no per-op timings"),
        (etdump([QNN_BLOCK[:-1]]), "did not finish"),
        (etdump([[("Method::execute", -1, 9, 1)]]), "ends before it starts"),
        (b"\xf0\xff\xff\x7fED00" + bytes(24), "an offset points"),
        (etdump([]), "no timed inference"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_is_named_and_nothing_is_stored(cli, repo, content, message):
    Path("bad").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in cli("import", "bad", status=2).err
    assert not repo.exists()


LINTING = """Msg Timestamp, Message, Time, Unit of Measurement, Timing Source, Event Level, Event Identifier
1,EXECUTE,3000,US,NETRUN,ROOT,null
1,EXECUTE,150000,CYCLES,BACKEND,ROOT,Accelerator (critical path execute) time (cycles)
1,EXECUTE,140000,CYCLES,BACKEND,SUB-EVENT,conv:OpId_9 (cycles)
1,EXECUTE,1500,CYCLES,BACKEND,SUB-SUB-EVENT,Wait (Scheduler) time
1,EXECUTE,"",CYCLES,BACKEND,SUB-SUB-SUB-EVENT,Output OpId_3
"""


def test_qnn_remarks_below_an_op_are_no_ops():
    Path("lint.csv").write_text(LINTING)
    report = xcheck.profile(xcheck.import_results("lint.csv"))
    assert [(op.name, op.avg) for op in report.ops if op.role == "op"] == [("conv:OpId_9 (cycles)", 140_000)]
    assert [total.statistics.avg for total in report.totals] == [3000, 150_000]


def gpu_trace():
    def node(name, duration):
        facts = {"op_name": name, "provider": "CUDAExecutionProvider"}
        return {"cat": "Node", "name": f"{name}_kernel_time", "dur": duration, "args": facts}

    kernel = {"cat": "Kernel", "name": "gemm", "dur": 2500, "args": {"op_name": "Conv"}}
    copy = {"cat": "Kernel", "name": "memcpy", "dur": 9, "args": {"op_name": ""}}
    run = [
        node("Conv", 20),
        kernel,
        kernel,
        node("Reshape", 40),
        copy,
        {"cat": "Session", "name": "model_run", "dur": 5100},
    ]
    Path("cuda.json").write_text(json.dumps([copy, *run, *run]))
    return "cuda.json"


def test_a_node_takes_the_time_of_its_gpu_kernels():
    report = xcheck.profile(xcheck.import_results(gpu_trace()), no_fallback=True)
    assert {op.name: op.avg for op in report.ops if op.role == "op"} == {"Conv": 5000, "Reshape": 40}
    assert report.verdict == "pass"


@pytest.mark.parametrize("content", [LINTING, '[{"name": "Conv_0", "averageMs": 1.5}]'])
def test_a_profile_that_cannot_show_cpu_ops_does_not_pass(cli, content):
    Path("profile").write_text(content)
    xcheck.import_results("profile", name="npu")
    for sides in (["npu"], ["npu", "npu"]):
        assert "leaves out the ops" in " ".join(cli("profile", *sides, "--no-fallback", status=3).out.split())


@pytest.mark.parametrize(
    ("record", "verdict"),
    [
        ({"details": {"placement": [{"name": "d", "op_type": "Det", "backend": "CPU", "fallback": True}]}}, "fail"),
        ({"accelerator": "QNN", "accelerated_ops": 0}, "inconclusive"),
    ],
)
def test_an_attached_profile_does_not_pass_against_the_record(store, record, verdict):
    port = store("port", [[0.5, 0.5]])
    with Repo(write=True) as opened:
        opened.writer().end(dataclasses.replace(port, provenance=dataclasses.replace(port.provenance, **record)))
    xcheck.import_results(gpu_trace(), attach="port")
    assert xcheck.profile("port", no_fallback=True).verdict == verdict
