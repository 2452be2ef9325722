"""The options that decide a verdict, for every command that gives one."""

import click

from xcheck.cli import shared


def _number(flag: str, help: str) -> shared.Decorator:
    return click.option(flag, metavar="X", type=float, help=help)


task_option = click.option(
    "--task", type=shared.TASK_CHOICE, help="How to read the outputs. [default: the reference's]"
)
mask_option = click.option("--mask", metavar="INPUT", help="Leave out the positions at which this input is 0.")

criteria_options = shared.combine(
    _number("--delta", "The largest difference in a class's probability [default: 0.01], or a box's score [0.05]."),
    click.option("--top-k", metavar="K", type=int, help="How many classes to compare [default: 5], or neighbors [10]."),
    _number("--tie", "Classes: scores this close count as equal. [default: 1e-6]"),
    _number("--atol", "Tensors: an element may differ by atol + rtol * |A|. [default: 1e-5]"),
    _number("--rtol", "Tensors: see --atol [default: 1e-3]. Embeddings: of the norm [0.02]."),
    _number("--steps", "Tensors: it may differ by this many quantization steps more."),
    _number("--iou", "The least overlap of a matched box [default: 0.9], or of a segmented class [0.5]."),
    _number("--min-score", "Detection: the score from which a box counts. [default: 0.25]"),
    _number("--min-agreement", "Segmentation: the share of a frame's pixels that must agree. [default: 0.99]"),
    _number("--min-cosine", "Embeddings: the lowest cosine allowed. [default: 0.99]"),
    click.option(
        "--flag",
        metavar="KINDS",
        multiple=True,
        help="The kinds that flag a frame, such as top1,order,delta. [default: all]",
    ),
    task_option,
    click.option("--outputs", metavar="A,B", multiple=True, help="Compare only these outputs of the reference."),
    shared.key_value_option("--pair", help="An output of the reference, and the port's name for it."),
    mask_option,
    click.option("--common", is_flag=True, help="Compare the frames that both have; missing ones do not fail."),
    click.option("--calibrated", is_flag=True, help="Judge against the reference's own noise: see `xcheck calibrate`."),
    click.option(
        "--baseline", metavar="EXP", shell_complete=shared.complete_experiment, help="Judge against this accepted port."
    ),
    shared.path_option("--policy", "Judge by the gates and waivers in this TOML file."),
    shared.moved_data_option,
    shared.allow_code_option,
)
