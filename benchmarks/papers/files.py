"""Finds a data file in the user's folder, or downloads it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch.hub


class DataError(Exception):
    """A file is missing, damaged or cannot be downloaded."""


@contextmanager
def data_file(folder: Path | None, name: str, url: str) -> Iterator[Path]:
    """Yields the file's path. Whatever goes wrong in the block is blamed on the file, by name."""
    path = (folder or Path(torch.hub.get_dir()) / "tanhexp_papers") / name
    if not path.is_file():
        if folder is not None:
            raise DataError(f"{path} is missing. It can be downloaded from {url}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise DataError(f"{path} could not be downloaded from {url}: {error}") from error
    try:
        yield path
    except Exception as error:  # gzip, tar, zip, JPEG, CSV and JSON each have errors of their own
        raise DataError(f"{path} is damaged ({error}). Replace it with {url}") from error


def check_shape(found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(f"its shape is {tuple(found)}, not {tuple(expected)}")
