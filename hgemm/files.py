"""Where the cache is, and reading and writing files safely."""

import codecs
import os
import uuid
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("HGEMM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hgemm"


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with any line ends. Raises `ValueError` if the file cannot be read."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def check_version(found: object, newest: int, what: str = "format") -> None:
    """Every release reads what the earlier ones stored. Raises `ValueError` for what a later one did."""
    if type(found) is not int or found < 1:
        raise ValueError(f"its {what} has {found!r} as its version")
    if found > newest:
        raise ValueError(f"its {what} is version {found}, and this release reads up to {newest}: upgrade gemmsmith")


def publish(path: Path, data: bytes, durable: bool = True) -> None:
    """A reader sees all of the file or none. `durable` waits for the disk, which a cache need not do."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
