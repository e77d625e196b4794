"""Write a record to one file, atomically and with a checksum, and read it back."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.numpy

from ..aliases import PathLike
from ..errors import ArgumentError, FileFormatError, ModularError, UnregisteredClassError
from . import schema
from .encoding import check_nesting, decode, decode_trees, encode
from .migration import record_from_version_1, tree_from_version_1
from .trees import TOO_DEEP

# The checksum covers every byte of the file, with this in its own place.
_BLANK = b'"checksum":"' + b"0" * 64


def write_file(path: PathLike, record: schema.Record) -> None:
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
        "format": schema.FORMAT,
        "format_version": str(schema.VERSION),
        "kind": next(kind for kind, cls in schema.RECORDS.items() if isinstance(record, cls)),
        "checksum": "0" * 64,
        "content": json.dumps(content, separators=(",", ":")),
    }
    if (
        len(json.dumps(metadata)) > schema.MOST_HEADER_BYTES
        or numbers.nbytes > schema.MOST_FILE_BYTES - schema.MOST_HEADER_BYTES
    ):
        raise FileFormatError(
            f"{path} would be past the size limit. Freeze the model, and save that."
        )
    blank = safetensors.numpy.save({"numbers": numbers}, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")  # beside it, so that a rename is atomic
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


@contextmanager
def reading(path: PathLike) -> Iterator[schema.Record]:
    """A file's record. What goes wrong in the `with` body is blamed on the file too."""
    with open(path, "rb") as file:
        size, header_size = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            if file.read(1) != b"{":
                raise FileFormatError("it is not a gpflow_modular file")
            if header_size > schema.MOST_HEADER_BYTES or size > schema.MOST_FILE_BYTES:
                raise FileFormatError(
                    f"it is damaged, or past the limits of {schema.MOST_HEADER_BYTES >> 20} MB "
                    f"of header and {schema.MOST_FILE_BYTES >> 30} GB in all"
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


def _parse(data: bytes, header_size: int) -> schema.Record:
    if len(data) < 8 + header_size:
        raise FileFormatError("it is truncated")
    header = json.loads(data[8 : 8 + header_size])
    metadata = header.get("__metadata__", {})
    if metadata.get("format") != schema.FORMAT:
        raise FileFormatError("it is not a gpflow_modular file")
    if (version := int(metadata["format_version"])) > schema.VERSION:
        raise FileFormatError(
            f"it has format version {version}, which is newer than this "
            f"gpflow_modular's {schema.VERSION}. Upgrade the package"
        )
    if len(data) < 8 + header_size + header["numbers"]["data_offsets"][1]:
        raise FileFormatError("it is truncated")
    blank = data.replace(_stamp(metadata["checksum"]), _BLANK, 1)
    if hashlib.sha256(blank).hexdigest() != metadata["checksum"]:
        raise FileFormatError("it is damaged: its checksum does not match its contents")
    numbers = safetensors.numpy.load(data)["numbers"]
    kind, content = metadata["kind"], json.loads(metadata["content"])
    record, branches = content["record"], content["trees"]
    check_nesting(record)
    trees = decode_trees(list(map(tree_from_version_1, branches)) if version == 1 else branches)
    record = record_from_version_1(record, kind) if version == 1 else record
    return decode(record, kind, trees, numbers)
