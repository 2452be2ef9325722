"""What a user's Python file imports and defines, found without running it."""

import ast
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from xcheck.records.errors import InputError, did_you_mean


def with_imports(script: Path, folder: Path) -> list[Path]:
    """The script, then the modules in `folder` that its import statements reach."""
    found = [script]
    for file in found:  # it grows meanwhile
        for module, level in _imports(file):
            base = file.parent.joinpath(*[".."] * (level - 1)) if level else folder
            found += [path for path in map(Path.resolve, module_files(module, base)) if path not in found]
    return found


def check_function(script: Path, function: str) -> None:
    """Refuses a hook whose file cannot define it, since it never mentions it."""
    nodes = _nodes(script)
    if nodes and function.encode() not in script.read_bytes() and "*" not in _imported_names(nodes):
        known = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
        raise InputError(f"{script.name} has no function {function!r}.{did_you_mean(function, known)} Check the hook.")


def _imported_names(nodes: list[ast.AST]) -> list[str]:
    return [node.name for node in nodes if isinstance(node, ast.alias)]


def _imports(file: Path) -> Iterator[tuple[str, int]]:
    """Each module's name, with the number of dots before it."""
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}", node.level) for alias in node.names)


def _nodes(file: Path) -> list[ast.AST]:
    """Empty for a file that does not parse: its job will say why."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        return list(ast.walk(ast.parse(file.read_bytes(), file)))
    return []


def module_files(module: str, folder: Path) -> Iterator[Path]:
    """What importing it runs, from the outermost package inwards."""
    for part in filter(None, module.split(".")):
        folder /= part
        yield from filter(os.path.isfile, (folder / "__init__.py", Path(f"{folder}.py")))
