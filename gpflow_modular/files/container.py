"""Write a record to one file, atomically and with a checksum, and read it back."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
import safetensors.numpy

from ..errors import ArgumentError, FileFormatError, ModularError, UnregisteredClassError
from .encoding import TOO_DEEP, decode, encode
from .migration import from_version_1

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT = "gpflow_modular"
VERSION = 2
MOST_HEADER_BYTES = 64 << 20
MOST_FILE_BYTES = 4 << 30

# The checksum covers every byte of the file, with this in its own place.
_BLANK = b'"checksum":"' + b"0" * 64


def write_file(path: PathLike, kind: str, record: dict[str, Any]) -> None:
    if re.match(r"\w{2,}:/", os.fspath(path)):
        raise ArgumentError(f"{path} is a URL, and files are saved to local paths only.")
    path = Path(path).resolve()
    try:
        content, numbers = encode(record)
    except ModularError:
        raise
    except ValueError as error:
        raise FileFormatError(f"{path} was not written: {error}.") from None
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "kind": kind,
        "checksum": "0" * 64,
        "content": json.dumps(content, separators=(",", ":")),
    }
    if (
        len(json.dumps(metadata)) > MOST_HEADER_BYTES
        or numbers.nbytes > MOST_FILE_BYTES - MOST_HEADER_BYTES
    ):
        raise FileFormatError(
            f"{path} would be past the size limit. Freeze the model, and save that."
        )
    blank = safetensors.numpy.save({"numbers": numbers}, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_beside(path)
    try:
        with draft.open("xb") as file:
            file.write(blank.replace(_BLANK, _stamp(hashlib.sha256(blank).hexdigest()), 1))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def draft_beside(path: Path) -> Path:
    """A hidden name on the same file system, from where a rename is atomic."""
    return path.with_name(f".{uuid.uuid4().hex}.draft")


@contextmanager
def reading(path: PathLike) -> Iterator[tuple[str, dict[str, Any]]]:
    """A file's kind and record. What goes wrong in the `with` body is blamed on the file too."""
    with open(path, "rb") as file:
        size, header_size = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            if file.read(1) != b"{":
                raise FileFormatError("it is not a gpflow_modular file")
            if header_size > MOST_HEADER_BYTES or size > MOST_FILE_BYTES:
                raise FileFormatError(
                    f"it is damaged, or past the limits of {MOST_HEADER_BYTES >> 20} MB of header "
                    f"and {MOST_FILE_BYTES >> 30} GB in all"
                )
            file.seek(0)
            yield _parse(file.read(), header_size)
        except (FileFormatError, UnregisteredClassError) as error:
            raise type(error)(f"Cannot load {path}: {str(error).rstrip('.')}.") from None
        except RecursionError:
            raise FileFormatError(f"Cannot load {path}: {TOO_DEEP}.") from None
        except Exception as error:
            raise FileFormatError(f"Cannot load {path}: it is damaged ({error!s:.300}).") from error


def _stamp(checksum: str) -> bytes:
    return _BLANK[:-64] + checksum.encode()


def _parse(data: bytes, header_size: int) -> tuple[str, dict[str, Any]]:
    if len(data) < 8 + header_size:
        raise FileFormatError("it is truncated")
    header = json.loads(data[8 : 8 + header_size])
    metadata = header.get("__metadata__", {})
    if metadata.get("format") != FORMAT:
        raise FileFormatError("it is not a gpflow_modular file")
    if (version := int(metadata["format_version"])) > VERSION:
        raise FileFormatError(
            f"it has format version {version}, which is newer than this "
            f"gpflow_modular's {VERSION}. Upgrade the package"
        )
    if len(data) < 8 + header_size + header["numbers"]["data_offsets"][1]:
        raise FileFormatError("it is truncated")
    blank = data.replace(_stamp(metadata["checksum"]), _BLANK, 1)
    if hashlib.sha256(blank).hexdigest() != metadata["checksum"]:
        raise FileFormatError("it is damaged: its checksum does not match its contents")
    numbers = safetensors.numpy.load(data)["numbers"]
    kind, record = metadata["kind"], decode(json.loads(metadata["content"]), numbers)
    return kind, from_version_1(kind, record) if version == 1 else record
