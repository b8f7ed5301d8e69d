"""Atomic file replacement: a reader sees the old file or the complete new one."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType

type ReplaceHook = Callable[[Path], None]

replace_hooks: ContextVar[Mapping[Path, ReplaceHook | None]] = ContextVar("replace_hooks", default=MappingProxyType({}))
"""By absolute target path, a function that receives the complete temporary file and may raise to keep the target."""


def compute_name_digest(target: Path) -> str:
    """Return 16 hexadecimal digits that identify `target` in the names of its temporary siblings."""
    return hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]


def get_partial_path(target: Path, tag: str) -> Path:
    """Return the path of a hidden temporary sibling of `target` whose name ends in `tag`."""
    return target.with_name(f".partial-{compute_name_digest(target)}-{tag}")


@contextmanager
def write_atomically(path: str | os.PathLike[str], *, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds.

    The temporary path has the same extensions, because libraries select the file format from them.
    The file is flushed to disk before the rename. With `is_durable=False`, for results that can be recomputed, it is
    flushed only if it replaces a file or a log will record it, since a rerun trusts a recorded file's status.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = get_partial_path(target, secrets.token_hex(4) + "".join(target.suffixes[-2:])[-16:])
    try:
        yield temporary
        if is_durable or target.absolute() in replace_hooks.get() or target.exists():
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        if hook := replace_hooks.get().get(target.absolute()):
            hook(temporary)
        temporary.replace(target)
    except OSError as error:
        if error.strerror and (error.filename is None or str(error.filename) == str(temporary)):
            error.filename = str(target)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: str | os.PathLike[str], document: object) -> None:
    """Write `document` as indented, standard JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
