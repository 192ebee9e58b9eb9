"""Opening a checkpoint's file, without trusting it."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from pgf_lightning.checkpoints import migrations

Source = str | Path | IO[bytes]


def read_checkpoint(source: Source) -> dict[str, Any]:
    with verified(source) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
            raise ValueError(f"{source} is not a pgf_lightning checkpoint, or holds more than plain data") from error
    migrations.header_of(checkpoint, str(source))
    return checkpoint


@contextmanager
def verified(source: Source) -> Iterator[IO[bytes]]:
    """The open file, once its checksums have been compared. torch stores them, but never looks at them."""
    with fsspec.open(str(source), expand=False) if isinstance(source, str | Path) else nullcontext(source) as file:
        start = file.tell()
        try:
            with zipfile.ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except zipfile.BadZipFile, NotImplementedError, UnicodeError, EOFError:
            is_whole = False
        if not is_whole:
            raise ValueError(f"{source} is damaged, or is not a pgf_lightning checkpoint")
        file.seek(start)
        yield file
