import hashlib
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import xcheck
from tests.features.explain.toys import save_model
from tests.store.contents import stored

HOOKS = """
import numpy as np
from PIL import Image

def load(path):
    pixels = Image.open(path).convert("RGB").resize((32, 32), Image.BILINEAR)
    return (np.asarray(pixels, np.float32) / 255).transpose(2, 0, 1)

def best(scores):
    return {"class": scores.argmax()}

def broken(path):
    return 1 / 0
"""


@pytest.fixture
def run(models, drawings):
    return lambda model="float.onnx", **options: xcheck.run(
        models[model], **{"data": drawings, "preprocess": "unit"} | options
    )


def interrupt_at(frames):
    def progress(done, _total):
        if done >= frames:
            raise KeyboardInterrupt

    return progress


def test_the_record_is_enough_to_run_it_again(run, models, drawings):
    experiment = run(tags="a, b")
    made = experiment.provenance
    assert (experiment.status, experiment.frames, experiment.tags) == ("complete", 120, ("a", "b"))
    assert made.model_hash == hashlib.sha256(models["float.onnx"].read_bytes()).hexdigest()
    assert (made.model, made.data, made.preprocess) == (str(models["float.onnx"]), str(drawings), "unit")
    assert made.runtime_version and made.cpu and made.options["optimization"] == "all"
    assert experiment.accuracy.top1 > 0.85 and experiment.class_names[0] == "blue-circle"
    assert experiment.latency_ms.p10 <= experiment.latency_ms.p90
    names, _, digests, _ = stored(experiment)
    assert digests[5] == hashlib.sha256((drawings / names[5]).read_bytes()).digest()[:16]


def test_results_do_not_depend_on_jobs(run):
    assert stored(run("int8.tflite", jobs=1, batch_size=7)) == stored(run("int8.tflite", jobs=3, batch_size=7))


def test_like_takes_frames_labels_and_preprocessing_but_not_tags(run, models):
    reference = run(limit=30, tags="x")
    port = xcheck.run(models["float.tflite"], like=reference)
    assert stored(port)[:3] == stored(reference)[:3]
    assert (port.tags, port.class_names) == ((), reference.class_names)
    assert xcheck.compare(reference, port, delta=1e-4).passed


def test_images_without_preprocessing_warn(cli, models, drawings):
    assert "--preprocess" in cli("run", models["int8.tflite"], "--data", drawings, "--limit", 2).err
    assert xcheck.list()[0].provenance.preprocess == "unit"


def test_a_taken_name_moves_at_once_and_the_old_experiment_stays(run):
    first = run(name="x", limit=2)
    with pytest.raises(xcheck.InputError, match="--replace"):
        run(name="x")
    with pytest.raises(KeyboardInterrupt):
        run(name="x", replace=True, progress=interrupt_at(1))
    assert xcheck.show("x").status == "interrupted"
    second = run(name="x", replace=True, limit=3)
    assert (xcheck.show("x").id, xcheck.show(first.id[:8]).name) == (second.id, None)


def test_hooks_run_and_are_hashed(run):
    Path("hooks.py").write_text(HOOKS)
    plain = run(limit=20)
    hooked = run(like=plain, preprocess="hooks.py:load", postprocess="hooks.py:best")
    assert hooked.provenance.hook_hashes["preprocess"] == hashlib.sha256(HOOKS.encode()).hexdigest()
    assert (hooked.task, hooked.accuracy.top1) == ("classification", plain.accuracy.top1)
    with pytest.raises(xcheck.InputError, match=r"ZeroDivisionError.*line 13"):
        run(preprocess="hooks.py:broken")
    assert len(xcheck.list()) == 2


def test_a_hook_named_by_a_foreign_repo_needs_consent(run, cli, models, repo):
    Path("hooks.py").write_text(HOOKS + "open('ran', 'w').close()\n")
    run(limit=4, preprocess="hooks.py:load", name="a")
    cli("run", models["int8.onnx"], "--like", "a")
    shutil.copy(repo, "received.db")
    Path("ran").unlink()
    for command in (("run", models["int8.onnx"], "--like", "a"), ("calibrate", "a")):
        assert "--allow-code" in cli(*command, "--repo", "received.db", status=2).err
    assert not Path("ran").exists()
    cli("calibrate", "a", "--repo", "received.db", "--allow-code")


def test_an_unreadable_image_stops_the_run(run, drawings):
    shutil.copytree(drawings, "images")
    victim = sorted(Path("images").rglob("*.png"))[50]
    victim.write_bytes(victim.read_bytes()[:200])
    with pytest.raises(xcheck.InputError, match=victim.name):
        run(data="images")
    assert all(experiment.status == "failed" for experiment in xcheck.list())


@pytest.mark.parametrize("stop", [20, 150])
def test_resume_gives_the_result_of_an_unbroken_run(run, stop):
    options = {"batch_size": 3, "repeat": 2}
    with pytest.raises(KeyboardInterrupt):
        run(name="broken", progress=interrupt_at(stop), **options)
    assert xcheck.show("broken").status == "interrupted"
    resumed, whole = run(name="broken", resume=True, **options), run(name="whole", resume=True, **options)
    assert (resumed.status, resumed.accuracy, resumed.unstable_frames) == ("complete", whole.accuracy, 0)
    assert stored(resumed) == stored(whole)
    assert run(name="whole", resume=True, **options) == whole


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "int8.onnx"}, "model"),
        ({"options": {"optimization": "none"}}, "options"),
        ({"preprocess": "raw"}, "preprocessing"),
        ({"limit": 100}, "data"),
    ],
)
def test_resume_refuses_a_change(run, change, cause):
    with pytest.raises(KeyboardInterrupt):
        run(name="x", progress=interrupt_at(20))
    with pytest.raises(xcheck.InputError, match=f"its {cause}.* changed"):
        run(name="x", resume=True, **change)


def test_resume_refuses_a_changed_frame_of_the_same_size(run):
    frames = np.zeros((40, 3, 32, 32), np.float32)
    np.save("frames.npy", frames)
    with pytest.raises(KeyboardInterrupt):
        run(data="frames.npy", preprocess=None, name="x", progress=interrupt_at(20))
    np.save("frames.npy", frames + 0.5)
    with pytest.raises(xcheck.InputError, match="data changed"):
        run(data="frames.npy", preprocess=None, name="x", resume=True)


@pytest.mark.parametrize("keep", ["full", "top-k"])
def test_resume_refuses_a_change_that_no_hash_covers(run, keep):
    gains = [1]

    def scaled(scores):
        return scores * gains[-1]

    options = {"name": "x", "keep": keep, "postprocess": scaled}
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt_at(20), **options)
    gains.append(0.5)
    with pytest.raises(xcheck.InputError, match="now give other outputs"):
        run(resume=True, **options)
    gains.pop()
    assert run(resume=True, **options).status == "complete"


def test_a_model_that_differs_from_itself_can_be_resumed(run):
    rng = np.random.default_rng(0)
    options = {"name": "x", "postprocess": lambda scores: scores * rng.random()}
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt_at(20), **options)
    assert run(resume=True, **options).status == "complete"


def test_a_path_may_be_written_as_on_windows(models, drawings):
    Path("my models").mkdir()
    shutil.copy(models["float.onnx"], "my models")
    Path("sweep.toml").write_text(
        f"data = '{drawings}'\npreprocess = 'unit'\nlimit = 4\n"
        "[reference]\nmodel = '.\\my models\\float.onnx'\n[[port]]\nmodel = 'my models\\float.onnx'\n"
    )
    assert xcheck.sweep("sweep.toml").exit_status == 0


def test_repeat_reveals_a_port_that_differs_from_itself(run):
    calls = iter(range(1000))
    flaky = run(limit=10, repeat=3, postprocess=lambda scores: scores[::-1] if next(calls) == 14 else scores)
    result = xcheck.compare(run(limit=10), flaky)
    assert (flaky.unstable_frames, result.verdict, result.repeat) == (1, "fail", 1)


def test_a_moved_project_keeps_working(models, drawings):
    Path("old/images").mkdir(parents=True)
    shutil.copy(models["float.onnx"], "old")
    Image.new("RGB", (8, 8)).save("old/images/a.png")
    xcheck.run("old/float.onnx", "old/images", preprocess="unit", name="a", repo="old/x.db")
    Path("old").rename("new")
    assert xcheck.calibrate("a", repo="new/x.db").frames == 1


@pytest.mark.parametrize(("before", "after"), [(None, "tensor"), ("embedding", None)])
def test_resume_refuses_another_task(run, before, after):
    run(name="x", limit=2, task=before)
    with pytest.raises(xcheck.InputError, match="its --task changed"):
        run(name="x", limit=2, task=after, resume=True)


def test_like_warns_of_a_hook_that_was_edited(cli, run, models):
    Path("hooks.py").write_text(HOOKS)
    run(name="first", preprocess="hooks.py:load", limit=2)
    assert "has changed" not in cli("run", models["float.onnx"], "--like", "first").err
    Path("hooks.py").write_text(HOOKS.replace("255", "256"))
    assert "hooks.py has changed since first" in cli("run", models["float.onnx"], "--like", "first").err


def test_an_axis_that_is_as_long_as_the_batch_by_chance_is_not_split(cli):
    """The output is 2 x batch, as an LSTM's state is layers x batch."""
    model = onnx.load(save_model("m.onnx", [("Transpose", "x", "y")], {"x": ["batch", 2]}, "y"))
    onnx.save(onnx.shape_inference.infer_shapes(model), "m.onnx")
    np.save("x.npy", np.arange(8, dtype="f4").reshape(4, 2))
    assert "--batch-size 1" in cli("run", "m.onnx", "--data", "x.npy", "--batch-size", 2, status=2).err


def test_a_preset_that_an_integer_input_rounds_away_warns(cli, shared):
    model, images = shared / "models/resnet8/int8.tflite", shared / "inputs/cifar10/images"
    assert "only 2 levels" in cli("run", model, "--data", images, "--preprocess", "unit", "--limit", 2).err
    assert "level" not in cli("run", model, "--data", images, "--preprocess", "raw", "--limit", 2).err


@pytest.mark.parametrize(("outputs", "cure"), [("y", "--scores logits"), ("yz", "--task classification")])
def test_labels_that_give_no_accuracy_say_why(cli, outputs, cure):
    save_model("m.onnx", [("Exp", "x", name) for name in outputs], {"x": [1, 1]}, outputs)
    np.save("x.npy", np.float32([[-1], [1]]))
    Path("labels.txt").write_text("0 0\n1 1\n")
    assert cure in cli("run", "m.onnx", "--data", "x.npy", "--labels", "labels.txt").err
