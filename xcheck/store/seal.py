"""Proof that this user recorded an experiment in this file, so that the code it names may run again unasked.

A host name or a flag could be forged by whoever sends a repo. A MAC under a key that never leaves the machine cannot.
"""

import hmac
import json
import os
from pathlib import Path

from xcheck.records.experiment import Experiment

_PASSING_KEY = os.urandom(32)  # where none can be kept


def fingerprint(text: str) -> str:
    """The same for equal texts of one user. Unlike a plain hash, it lets nobody else test a guess."""
    message = b"fingerprint:" + text.encode(errors="backslashreplace")
    return hmac.new(_key(create=True) or _PASSING_KEY, message, "sha256").hexdigest()


def seal_for(experiment: Experiment, repo: Path, *, create_key: bool) -> str | None:
    """None where there is no key and none can be made."""
    key = _key(create_key)
    made = experiment.provenance
    named = [made.runtime, made.options, made.python, made.model, made.preprocess, made.postprocess, made.hook_hashes]
    message = json.dumps([experiment.id, str(repo), *named], sort_keys=True).encode()
    return hmac.new(key, message, "sha256").hexdigest() if key else None


def _key(create: bool) -> bytes | None:
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "xcheck" / "key"
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"key.{os.getpid()}")
            draft.touch(mode=0o600)
            draft.write_bytes(os.urandom(32))
            try:
                path.hardlink_to(draft)  # unlike a rename, never replaces the key of a process that won the race
            except FileExistsError:
                pass
            finally:
                draft.unlink()
        return path.read_bytes()
    except (OSError, RuntimeError):
        return None
