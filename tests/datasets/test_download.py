"""Against a server on the loopback address. Oxford's own URLs are replaced in every test."""

import hashlib
import io
import multiprocessing
import os
import shutil
import signal
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aircraft_torch import DatasetError, FGVCAircraft, check_dataset, download_dataset
from aircraft_torch.datasets import download

fork = multiprocessing.get_context("fork")


def packed(folder, *extra):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        tar.add(folder, "fgvc-aircraft-2013b")
        for member in extra:
            tar.addfile(member, io.BytesIO())
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.failure == "http error":
            return self.send_error(503)
        self.send_response(200)
        self.send_header("Content-Length", str(len(server.content)))
        self.end_headers()
        return self.wfile.write(
            {"cut": server.content[:9000], "wrong bytes": server.content[::-1], None: server.content}[server.failure]
        )

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(demo, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = packed(demo / "fgvc-aircraft-2013b")
        server.failure = None
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(download, "URL", f"{server.url}/fgvc-aircraft-2013b.tar.gz")
        monkeypatch.setattr(download, "ANNOTATIONS_URL", f"{server.url}/fgvc-aircraft-2013b-annotations.tar.gz")
        monkeypatch.setattr(download, "CHECKSUM", f"md5:{hashlib.md5(server.content).hexdigest()}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_whole(root):
    assert check_dataset(root) == []
    assert not list(root.glob("*.partial"))


def test_download_once_with_the_terms_first(server, tmp_path, capsys):
    assert len(FGVCAircraft(tmp_path, download=True)) == len(FGVCAircraft(tmp_path, download=True)) == 48
    assert capsys.readouterr().err.startswith("FGVC-Aircraft's photographs are for non-commercial research only")
    assert len(server.requests) == 1
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("failure", "message"), [("cut", "could not be downloaded"), ("wrong bytes", "checksum"), ("http error", "503")]
)
def test_a_failure_installs_nothing_and_a_retry_recovers(server, tmp_path, cli, failure, message):
    server.failure = failure
    assert message in cli("download", tmp_path, fails=True)
    assert not (tmp_path / "fgvc-aircraft-2013b").exists()
    server.failure = None
    assert cli("download", tmp_path).strip() == str(tmp_path / "fgvc-aircraft-2013b" / "data")
    assert_whole(tmp_path)


def test_two_processes_download_once(server, tmp_path):
    processes = [fork.Process(target=download_dataset, args=(tmp_path,)) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert ([process.exitcode for process in processes], len(server.requests)) == ([0, 0], 1)
    assert_whole(tmp_path)


def test_a_kill_during_extraction(server, tmp_path):
    def dying():
        plain = download._plain_member
        left = iter(range(30, -1, -1))
        download._plain_member = lambda *member: plain(*member) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        download_dataset(tmp_path)

    process = fork.Process(target=dying)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert not (tmp_path / "fgvc-aircraft-2013b").exists()
    download_dataset(tmp_path)
    assert len(server.requests) == 1
    assert_whole(tmp_path)


@pytest.mark.parametrize("kind", ["climbing", "absolute", "link"])
def test_a_member_that_leaves_the_folder(demo, tmp_path, kind):
    member = tarfile.TarInfo(
        {"climbing": "../../../outside", "absolute": str(tmp_path / "outside"), "link": "link"}[kind]
    )
    if kind == "link":
        member.type = tarfile.SYMTYPE
        member.linkname = str(tmp_path)
    archive = tmp_path / "archive.tar.gz"
    archive.write_bytes(packed(demo / "fgvc-aircraft-2013b", member))
    with pytest.raises(DatasetError, match="was not installed"):
        download_dataset(tmp_path / "root", source=archive, checksum=hashlib.sha256(archive.read_bytes()).hexdigest())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["archive.tar.gz", "root"]
    assert not (tmp_path / "root" / "fgvc-aircraft-2013b").exists()


def test_a_mirror_a_local_archive_and_one_in_the_root(server, tmp_path):
    archive = tmp_path / "fgvc-aircraft-2013b.tar.gz"
    archive.write_bytes(server.content)
    for root, source in ((tmp_path / "a", f"{server.url}/mirror"), (tmp_path / "b", archive), (tmp_path, None)):
        download_dataset(root, source=source)
        assert_whole(root)
    with pytest.raises(DatasetError, match="checksum"):
        download_dataset(tmp_path / "c", source=archive, checksum="0" * 32)
    assert (server.requests, archive.read_bytes()) == (["/mirror"], server.content)


def test_half_a_dataset_is_completed_and_nothing_is_overwritten(own_demo):
    edited, *others = sorted((own_demo / "images").iterdir())
    for path in (*others[20:], own_demo / "families.txt"):
        path.unlink()
    shutil.copyfile(others[0], edited)
    with pytest.warns(UserWarning, match=f"{edited.name} differs"):
        download_dataset(own_demo)
    assert edited.read_bytes() == others[0].read_bytes()
    assert_whole(own_demo)


def test_annotations_are_checked_file_by_file(server, real_data, tmp_path):
    with pytest.raises(DatasetError, match="not the official one"):
        download_dataset(tmp_path, annotations_only=True)
    server.content = packed(real_data / "fgvc-aircraft-2013b")
    download_dataset(tmp_path, annotations_only=True)
    assert server.requests == ["/fgvc-aircraft-2013b-annotations.tar.gz"] * 2
    assert check_dataset(tmp_path, annotations_only=True) == []


def test_one_changed_annotation_file_is_refused(server, own_demo, tmp_path, monkeypatch):
    hashes = {name: hashlib.sha256((own_demo / name).read_bytes()).hexdigest() for name in download.official_hashes()}
    monkeypatch.setattr(download, "official_hashes", lambda: hashes)
    download_dataset(tmp_path / "whole", annotations_only=True)
    (own_demo / "images_box.txt").write_text("")
    server.content = packed(own_demo.parent)
    with pytest.raises(DatasetError, match=r"images_box\.txt is not the official one"):
        download_dataset(tmp_path / "changed", annotations_only=True)


def test_images_join_annotations_that_are_there(own_demo):
    shutil.rmtree(own_demo / "images")
    assert download_dataset(own_demo.parent.parent) == own_demo
    assert_whole(own_demo)
