"""Reads `INPUT STAGE [OPTIONS] STAGE ...` by the options that each stage declares, and prints a stage's help."""

from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from xcheck import registry
from xcheck.records.errors import did_you_mean

if TYPE_CHECKING:
    from xcheck.records.options import Option
    from xcheck.stages.base import Stage

_METAVARS = {int: "N", float: "X", Path: "PATH"}


class ScriptCommand(click.Command):
    """Whatever follows `--` is for the user's script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, self.take_own_words(ctx, args[:end]))
        if args[end + 1 :] and ctx.params.get("script_args"):
            ctx.fail("Give the script's arguments either after -- or with --script-args.")
        ctx.params["script_args"] = args[end + 1 :] or ctx.params.get("script_args") or ()
        return rest

    def take_own_words(self, ctx: click.Context, words: list[str]) -> list[str]:
        return words


class ChainCommand(ScriptCommand):
    """The command's options may stand anywhere. After a stage, an option that both have is the stage's."""

    def take_own_words(self, ctx: click.Context, words: list[str]) -> list[str]:
        params = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        takes_value = {flag: not param.is_flag for param in params for flag in param.opts}
        waiting, own, has_input = deque(words), [], False
        stages: list[_StageWords] = []
        while waiting:
            word = waiting.popleft()
            flag = word.partition("=")[0]
            if stages and word in ctx.help_option_names and not ctx.resilient_parsing:
                stages[-1].show_help(ctx)
            if stages and word.startswith("-") and (flag not in takes_value or stages[-1].declares(flag)):
                stages[-1].read(word, waiting)
            elif word.startswith("-"):
                if flag not in takes_value and not ctx.resilient_parsing:
                    ctx.fail(
                        f"No such option {flag}.{did_you_mean(flag, takes_value)} A stage's options follow its name."
                    )
                own += [word, waiting.popleft()] if takes_value.get(word) and waiting else [word]
            elif has_input or word in registry.names("stage"):
                stages.append(_StageWords(word))
            else:
                own, has_input = [*own, word], True
        ctx.params["stages"] = [{stage.name: stage.options} for stage in stages]
        return own

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        stages = registry.load_all("stage")
        with formatter.section("Stages (`xcheck build STAGE --help` lists a stage's options)"):
            formatter.write_dl([(name, _summary(stage)) for name, stage in stages.items()])


class _StageWords:
    def __init__(self, name: str) -> None:
        self.name = name
        self.stage: type[Stage] = registry.load("stage", name)
        self.options: dict[str, Any] = {}

    def declares(self, flag: str) -> bool:
        return flag == "--python" or self._declared(flag.removeprefix("--")) is not None

    def read(self, word: str, waiting: deque[str]) -> None:
        """Take one option, and its value if it has one. The stage itself refuses what it does not know."""
        if word in ("-o", "--option") and waiting:
            word = waiting.popleft()
        key, has_value, value = word.lstrip("-").partition("=")
        option, negated = self._declared(key), self._declared(key.removeprefix("no-"))
        following = waiting[0] if waiting and not waiting[0].startswith("--") else None
        if has_value:
            self.options[key] = value
        elif option is None and negated and negated.type is bool:
            self.options[negated.name] = False
        elif option and option.type is bool:
            self.options[key] = waiting.popleft() if (following or "").lower() in ("true", "false") else True
        elif option or key == "python":
            if following is None:
                raise click.UsageError(f"The option --{key} of {self.name} needs a value.")
            self.options[key] = waiting.popleft()
        else:
            is_flag = following is None or following in (*registry.names("stage"), "-o", "-h")
            self.options[key] = True if is_flag else waiting.popleft()

    def show_help(self, ctx: click.Context) -> None:
        formatter = ctx.make_formatter()
        formatter.write_usage(f"{ctx.command_path} INPUT {self.name}", "[OPTIONS] [STAGE ...]")
        reads = " or ".join(self.stage.formats)
        with formatter.indentation():
            formatter.write_paragraph()
            formatter.write_text(f"{_summary(self.stage)} Reads {reads}; writes {self.stage.produces or 'the same'}.")
        if self.stage.example:
            with formatter.section("Example"):
                formatter.write_text(self.stage.example)
        rows = [_help_row(option) for option in self.stage.options]
        with formatter.section("Options"):
            formatter.write_dl([*rows, ("--python INTERPRETER", "Run this stage under another interpreter.")])
        click.echo(formatter.getvalue().rstrip())
        ctx.exit()

    def _declared(self, key: str) -> "Option | None":
        return next((o for o in self.stage.options if not o.name.endswith("*") and o.matches(key)), None)


def _summary(stage: "type[Stage]") -> str:
    return (stage.__doc__ or "").strip().partition("\n")[0]


def _help_row(option: "Option") -> tuple[str, str]:
    if option.name.endswith("*"):
        return f"--{option.name[:-1]}NAME[=VALUE]", option.help
    if option.type is bool:
        flags = f"--{option.name} / --no-{option.name}" if option.default else f"--{option.name}"
        return flags, option.help + (" [default: on]" if option.default else "")
    metavar = "|".join(option.choices) or _METAVARS.get(option.type, "TEXT")
    return f"--{option.name} {metavar}", option.help + (
        "" if option.default is None else f" [default: {option.default}]"
    )
