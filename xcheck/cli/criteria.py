"""The options that decide a verdict, for every command that gives one."""

import click

from xcheck.cli import shared
from xcheck.tasks import all_criteria
from xcheck.tasks.task import Criterion


def _tolerance_option(by_task: dict[str, Criterion]) -> shared.Decorator:
    first = next(iter(by_task.values()))
    help = " ".join(f"{task.capitalize()}: {criterion.help}." for task, criterion in by_task.items())
    return click.option(first.flag, metavar="K" if first.type is int else "X", type=first.type, help=help)


task_option = click.option(
    "--task", type=shared.TASK_CHOICE, help="How to read the outputs. [default: the reference's]"
)
mask_option = click.option("--mask", metavar="INPUT", help="Leave out the positions at which this input is 0.")

# How two experiments meet, for every command that takes two.
pairing_options = shared.combine(
    task_option,
    click.option("--outputs", metavar="A,B", multiple=True, help="Compare only these outputs of the reference."),
    shared.key_value_option("--pair", help="An output of the reference, and the port's name for it."),
    mask_option,
)

common_option = click.option(
    "--common", is_flag=True, help="Compare the frames that both have; missing ones do not fail."
)
baseline_option = click.option(
    "--baseline", metavar="EXP", shell_complete=shared.complete_experiment, help="Judge against this accepted port."
)
max_loss_option = click.option(
    "--max-loss", metavar="5%", help="The share of the reference's score that the port may lose. [default: 5%]"
)
policy_option = shared.path_option("--policy", "Judge by the gates and waivers in this TOML file.")

criteria_options = shared.combine(
    *map(_tolerance_option, all_criteria().values()),
    click.option(
        "--flag",
        metavar="KINDS",
        multiple=True,
        help="The kinds that flag a frame, such as top1,order,delta. [default: all]",
    ),
    pairing_options,
    common_option,
    click.option("--calibrated", is_flag=True, help="Judge against the reference's own noise: see `xcheck calibrate`."),
    baseline_option,
    policy_option,
    shared.moved_data_option,
    shared.allow_code_option,
)
