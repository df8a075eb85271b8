import errno
import multiprocessing
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from aircraft_torch import DatasetError, FGVCAircraft
from aircraft_torch.datasets.framing import Framing

fork = multiprocessing.get_context("fork")


def assert_right(root, cache, **options):
    options = {"size": 40, "target_keys": "boxes", **options}
    cached = FGVCAircraft(root, "val", cache=cache, **options)
    plain = FGVCAircraft(root, "val", **options)
    for (image, target), (plain_image, plain_target) in zip(cached, plain, strict=True):
        assert (image.size, image.tobytes()) == (plain_image.size, plain_image.tobytes())
        assert target["boxes"].tolist() == plain_target["boxes"].tolist()
    assert not list(cache.glob("*.partial"))


def test_each_setting_has_its_own_cache_and_is_decoded_once(demo, tmp_path, monkeypatch):
    settings = [{}, {"size": (30, 50)}, {"crop_to_box": True}, {"remove_banner": False}]
    for options in settings:
        assert_right(demo, tmp_path, **options)
    monkeypatch.delattr(Framing, "read")
    for options in settings:
        assert FGVCAircraft(demo, "val", "family", cache=tmp_path, **{"size": 40, **options})[-1][1] == 5
    assert len(list(tmp_path.glob("*.pixels"))) == 4


def test_a_changed_image_is_seen_even_with_its_size_and_time_put_back(own_demo, tmp_path):
    path = own_demo / "images" / f"{FGVCAircraft(own_demo, 'val').names[3]}.jpg"
    assert_right(own_demo, tmp_path / "cache")
    before = path.stat()
    Image.new("RGB", (192, 148), "red").save(path)
    os.truncate(path, before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_right(own_demo, tmp_path / "cache")
    assert len(list((tmp_path / "cache").glob("*.pixels"))) == 1


def test_changed_boxes_are_seen(own_demo, tmp_path):
    assert_right(own_demo, tmp_path / "cache", crop_to_box=True)
    boxes = own_demo / "images_box.txt"
    boxes.write_text("".join(f"{line[:7]} 5 5 90 70\n" for line in boxes.read_text().splitlines()))
    assert_right(own_demo, tmp_path / "cache", crop_to_box=True)


@pytest.mark.parametrize("length", [0, 100, 50_000])
def test_a_cut_file_is_rebuilt(demo, tmp_path, length):
    assert_right(demo, tmp_path)
    os.truncate(next(tmp_path.glob("*.pixels")), length)
    assert_right(demo, tmp_path)


def build(root, cache, kill_at=None):
    if kill_at is not None:
        setattr(*kill_at, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    FGVCAircraft(root, "val", size=40, cache=cache)


@pytest.mark.parametrize("point", [(Framing, "measure"), (Framing, "read"), (os, "fsync"), (Path, "replace")])
def test_a_killed_builder_leaves_nothing_that_is_trusted(demo, tmp_path, point):
    process = fork.Process(target=build, args=(demo, tmp_path, point))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert not list(tmp_path.glob("*.pixels"))
    assert_right(demo, tmp_path)


def test_builders_at_once(demo, tmp_path):
    processes = [fork.Process(target=build, args=(demo, tmp_path)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 3
    assert_right(demo, tmp_path)


def test_a_disk_without_room_is_refused_beforehand(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(DatasetError, match="MB free"):
        build(demo, tmp_path)


def test_a_disk_that_fills_up_leaves_no_cache(demo, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(DatasetError, match="No space left"):
            build(demo, tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] in ([], [".lock"])
    assert_right(demo, tmp_path)
