"""Checks that `--csv` and `--report` replace only this program's own earlier output."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from aircraft_torch.errors import InputError
from aircraft_torch.rendering.table import Table
from aircraft_torch.utils.files import write_text

# A CSV file cannot say which program wrote it, so the folder keeps a list of its tables' checksums.
MANIFEST = ".aircraft-torch.sha256"
LOCK = ".aircraft-torch.lock"
_PAGE_MARK = b"<dt>aircraft_torch</dt>"  # from the list of versions that ends every page


def check_page(path: Path, inputs: Collection[Path]) -> None:
    """Raise unless a page can be written at `path` with no loss. An empty file, as from `mktemp`, may be replaced."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's name must end in .html: {path}")
    _check_writable(path.parent)
    if os.path.lexists(path):
        _check_not_input(path, inputs, "--report")
        if not path.is_file() or (path.stat().st_size and _PAGE_MARK not in path.read_bytes()):
            raise InputError(f"{path} exists and is not a report of aircraft-torch: move it, or pass another --report")


def check_tables(folder: Path, names: Iterable[str], inputs: Collection[Path]) -> list[Path]:
    """Raise unless the named tables can be written into `folder` with no loss. Returns an earlier run's tables."""
    _check_writable(folder)
    manifest = folder / MANIFEST
    recorded = manifest.read_text("utf-8", "replace").splitlines() if manifest.is_file() else []
    file_names = {f"{name}.csv" for name in names} | {Path(line.partition("  ")[2]).name for line in recorded}
    existing = [folder / name for name in sorted(file_names) if name and os.path.lexists(folder / name)]
    for path in existing:
        _check_not_input(path, inputs, "--csv")
        if not path.is_file() or _manifest_line(path.name, path.read_bytes()) not in recorded:
            raise InputError(f"{path} is not an unchanged table of an earlier run: move it, or pass another --csv")
    return existing


def save_tables(tables: Mapping[str, Table], folder: Path, inputs: Collection[Path]) -> None:
    """Write each table as `<key>.csv`, in place of all tables of an earlier run."""
    from filelock import FileLock  # slow to import, and `--help` must not wait for it

    contents = {f"{key}.csv": table.to_csv() for key, table in tables.items()}
    lines = [_manifest_line(name, text.encode(errors="replace")) for name, text in contents.items()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        # In this order, a run that is killed at any point leaves only tables that the manifest lists.
        for path in check_tables(folder, tables, inputs):
            path.unlink()
        write_text(folder / MANIFEST, "\n".join(lines) + "\n")
        for name, text in contents.items():
            write_text(folder / name, text)


def _manifest_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def _check_not_input(path: Path, inputs: Collection[Path], option: str) -> None:
    if path.exists() and any(path.samefile(other) for other in inputs):
        raise InputError(f"{path} is an input of this command and would be replaced: pass another {option}")


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not a folder that can be written to")
