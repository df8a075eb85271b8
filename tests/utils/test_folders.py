import gzip
from pathlib import Path

import pytest

from aircraft_torch import LimitError
from aircraft_torch.utils.folders import files_in, listing_folders_once


@pytest.mark.parametrize("folder", [".", "labels"])
def test_a_list_of_files_gives_paths_stems_and_contents(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    contents = {"a.txt": b"", "a-1.TXT": b"x" * (1 << 16), "b.c.txt.gz": b"packed", "v1.0/a.txt": b"y" * 100_000}
    Path(folder, "v1.0").mkdir(parents=True)
    for name, content in contents.items():
        Path(folder, name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    files = files_in(Path(folder), (".txt", ".txt.gz"))
    assert list(files) == [Path(folder, name) for name in contents]
    assert files.paths() == [file.as_posix() for file in files]
    assert files.stems() == ["a", "a-1", "b.c", "v1.0/a"]
    assert list(files.contents()) == list(contents.values())
    with pytest.raises(LimitError, match=r"a-1\.TXT holds 65,536 bytes"):
        list(files[:2].contents(limit=10))


def test_a_listing_is_remembered_only_inside_the_block(tmp_path):
    (tmp_path / "a.txt").touch()
    with listing_folders_once():
        assert files_in(tmp_path, (".txt",)).names == ["a.txt"]
        (tmp_path / "b.txt").touch()
        assert files_in(tmp_path, (".txt",)).names == ["a.txt"]
    assert files_in(tmp_path, (".txt",)).names == ["a.txt", "b.txt"]
