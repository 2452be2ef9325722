"""Which file is the repo."""

import os
from pathlib import Path

from xcheck.records.experiment import PathLike

DEFAULT_NAME = "xcheck.db"


def locate(repo: PathLike | None = None) -> Path:
    """`repo`, else $XCHECK_REPO, else the nearest xcheck.db up to a git root, else where a new one would go."""
    named = repo or os.environ.get("XCHECK_REPO")
    if named:
        return Path(os.path.expanduser(named)).resolve()  # noqa: PTH111  (pathlib raises on ~nobody)
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / DEFAULT_NAME).exists():
            return (folder / DEFAULT_NAME).resolve()
        if (folder / ".git").exists():
            break
    return here / DEFAULT_NAME
