"""Where caches live, and how files are written so that nobody reads half of one."""

import glob
import io
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import fsspec
import platformdirs
import psutil


def cache_dir() -> Path:
    return Path(os.environ.get("PGF_CACHE_DIR") or platformdirs.user_cache_dir("pgf_lightning"))


def location(folder: str | Path, *names: str) -> Path | str:
    """A local path, or else an fsspec URL, which a `Path` would mangle."""
    folder = str(folder).removeprefix("file://")
    return "/".join([folder.rstrip("/"), *names]) if "://" in folder else Path(folder, *names)


def exists(path: str | Path) -> bool:
    system, name = fsspec.url_to_fs(str(path))
    return system.exists(name)


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place and the permissions of `path` once its content is whole."""
    if isinstance(place := location(path), str):
        yield (content := io.BytesIO())
        system, name = fsspec.url_to_fs(place)
        system.pipe_file(name, content.getvalue())
        return
    try:
        with _replacing(place.resolve()) as file:
            yield file
    except RuntimeError as error:
        if isinstance(cause := error.__context__, OSError):  # torch.save hides a full disk behind its own error.
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.{socket.gethostname()}."
    for left in path.parent.glob(f"{glob.escape(prefix)}[0-9]*.*.tmp"):  # Of writers that were killed.
        if (writer := left.name.removeprefix(prefix).partition(".")[0]).isdigit() and not psutil.pid_exists(
            int(writer)
        ):
            left.unlink(missing_ok=True)
    temporary = path.with_name(f"{prefix}{os.getpid()}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
