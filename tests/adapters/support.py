"""Small models, and ways to run them with and without xcheck."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import helper, numpy_helper

import xcheck
from xcheck import registry
from xcheck.store.repo import Repo

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 7 - 1


def frames(count=7, shape=(4,), name="frames.npy"):
    values = np.random.default_rng(0).random((count, *shape), dtype=np.float32)
    np.save(name, values)
    return values


def softmax(values):
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def stored(experiment):
    """Each output over all frames, as stored."""
    with Repo(None) as store:
        found = store.find(getattr(experiment, "id", experiment))
        reader = store.reader(found)
        return {spec.name: np.asarray(reader.output(spec.name, np.arange(found.frames))) for spec in found.outputs}


def only_output(experiment):
    (values,) = stored(experiment).values()
    return values


def save_onnx(nodes, inputs, outputs, weights=None, name="model.onnx", **saving):
    """`inputs` and `outputs` map the names of float tensors to their shapes."""
    ports = [
        [helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, shape) for key, shape in side.items()]
        for side in (inputs, outputs)
    ]
    constants = [numpy_helper.from_array(value, key) for key, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", *ports, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), name, **saving)
    return Path(name)


def matmul_onnx(batch="N", **saving):
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="product")
    return save_onnx([node], {"x": [batch, 4]}, {"y": [batch, 3]}, {"w": WEIGHTS}, **saving)


def two_way_onnx():
    """Its tensors are not in alphabetical order, and their names are no file names."""
    nodes = [helper.make_node("Sub", ["z:0", "a"], ["net/sub:0"]), helper.make_node("Add", ["z:0", "a"], ["add"])]
    return save_onnx(nodes, {"z:0": [1, 4], "a": [1, 4]}, {"net/sub:0": [1, 4], "add": [1, 4]})


def chain_tflite(*ops, batch=-1, name="model.tflite"):
    """Ops of one input each, such as SOFTMAX and ABS, on rows of four floats."""
    tensors = [
        schema.TensorT(name=f"t{place}", shape=[abs(batch), 4], shapeSignature=[batch, 4], type=0)
        for place in range(len(ops) + 1)
    ]
    codes = [getattr(schema.BuiltinOperator, op) for op in ops]
    operators = [schema.OperatorT(opcodeIndex=place, inputs=[place], outputs=[place + 1]) for place in range(len(ops))]
    for op, operator in zip(ops, operators):
        if op == "SOFTMAX":
            operator.builtinOptionsType = schema.BuiltinOptions.SoftmaxOptions
            operator.builtinOptions = schema.SoftmaxOptionsT(beta=1.0)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=code) for code in codes],
        subgraphs=[schema.SubGraphT(tensors=tensors, operators=operators, inputs=[0], outputs=[len(ops)])],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    Path(name).write_bytes(builder.Output())
    return Path(name)


def running_sum_tflite(name="sum.tflite"):
    """y = state = state + x, in a resource variable that starts as ones."""
    names = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ADD", "ASSIGN_VARIABLE")
    codes = [getattr(schema.BuiltinOperator, op) for op in names]

    def tensor(name, buffer=0):
        return schema.TensorT(name=name, shape=[1, 4], type=0, buffer=buffer)

    def op(name, inputs, outputs, kind=None, **settings):
        made = schema.OperatorT(opcodeIndex=names.index(name), inputs=inputs, outputs=outputs)
        if kind:
            made.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            made.builtinOptions = getattr(schema, f"{kind}T")(**settings)
        return made

    handle = schema.TensorT(name="handle", shape=[], type=schema.TensorType.RESOURCE)
    find = op("VAR_HANDLE", [], [0], "VarHandleOptions", container="", sharedName="state")
    steps = [op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1), find, op("READ_VARIABLE", [0], [2])]
    steps += [op("ADD", [1, 2], [3], "AddOptions"), op("ASSIGN_VARIABLE", [0, 3], [])]
    main = schema.SubGraphT(tensors=[handle, *map(tensor, "xsy")], operators=steps, inputs=[1], outputs=[3])
    start = schema.SubGraphT(
        tensors=[handle, tensor("ones", 1)], operators=[find, op("ASSIGN_VARIABLE", [0, 1], [])], inputs=[], outputs=[]
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127)) for code in codes],
        subgraphs=[main, start],
        buffers=[schema.BufferT(), schema.BufferT(data=np.ones(4, np.float32).view(np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    Path(name).write_bytes(builder.Output())
    return Path(name)


def litert_directly(model, values, resolver="BUILTIN_REF"):
    """The first output for each frame, in its own dtype, without xcheck. Real values are quantized first."""
    interpreter = Interpreter(str(model), experimental_op_resolver_type=OpResolverType[resolver])
    interpreter.allocate_tensors()
    source, sink = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    scale, zero_point = source["quantization"]
    if scale:
        limits = np.iinfo(source["dtype"])
        values = np.clip(np.rint(values / scale + zero_point), limits.min, limits.max)
    results = []
    for frame in values.astype(source["dtype"]):
        interpreter.set_tensor(source["index"], frame[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(sink["index"])[0])
    return np.array(results)


def script(name, body, interpreter="/bin/sh"):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{body}\n")
    path.chmod(0o755)
    return path


def has_ended(pid):
    """Waits a little, since a signal is not instant. A zombie has ended."""
    for _ in range(200):
        try:
            os.kill(pid, 0)
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return True
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            pass
        time.sleep(0.05)
    return False


def documented(page, first_line):
    """The fenced block of a page in docs/ that starts with that line."""
    blocks = (Path(__file__).parents[2] / "docs" / page).read_text().split("```")[1::2]
    (block,) = [body for body in (block.partition("\n")[2] for block in blocks) if body.startswith(first_line)]
    return block


def board_program(name="run"):
    return script(name, Path(__file__).with_name("board.py").read_text(), sys.executable)


def copying_program(name="copy", then=""):
    """INPUT_LIST OUTPUT_DIR: each frame's output is its input. `then` is more shell, to run at the end."""
    loop = 'n=0; while read -r f; do mkdir "$2/Result_$n"; cp "$f" "$2/Result_$n/y.raw"; n=$((n+1)); done < "$1"'
    return script(name, f"{loop}\n{then}")


def opaque_run(command, *, name=None, model="vendor.bin", batch_size=3, timeout=60, **options):
    """Run frames.npy through a program for which a frame, in and out, is four floats."""
    Path(model).write_bytes(b"opaque")
    options = {"command": command, "inputs": "x=float32,1x4", "outputs": "y=float32,1x4", **options}
    return xcheck.run(
        model, "frames.npy", runtime="command", options=options, batch_size=batch_size, timeout=timeout, name=name
    )


@contextmanager
def install_plugin(monkeypatch, name, class_name, source):
    """A runtime, as a package in the current folder."""
    metadata = Path("site", f"{name}-1.dist-info").absolute()
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[xcheck.runtimes]\n{name} = xcheck_{name}:{class_name}\n")
    (metadata.parent / f"xcheck_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.setenv("PYTHONPATH", str(metadata.parent), prepend=os.pathsep)  # for a sweep's jobs
    registry._entry_points.cache_clear()
    try:
        yield
    finally:
        registry._entry_points.cache_clear()
