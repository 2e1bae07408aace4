import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from data_files import write_idx

from margrave.core.errors import InputError
from margrave.data.catalogue import CATALOGUE, Download
from margrave.data.loading import load_data


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """The folder behind a local server, which stands in for every download address."""
    folder = tmp_path / "served"
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("MARGRAVE_MIRROR", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("MARGRAVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield folder
    server.shutdown()
    server.server_close()


def test_a_set_downloads_once_and_a_damaged_copy_is_replaced(served, tmp_path, monkeypatch):
    _, labels = write_idx(served / "fashion-mnist")
    sums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in served.glob("*/*")}
    monkeypatch.setitem(CATALOGUE, "fashion-mnist", Download("", sums, ("a", "b", "c")))
    data = load_data("Fashion_MNIST")
    assert data.source == "fashion-mnist" and data.test.classes == ("a", "b", "c")
    (tmp_path / "cache/fashion-mnist/t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert load_data("fashion-mnist").test.labels.tolist() == labels.tolist()
    shutil.rmtree(served)
    assert load_data("fashion-mnist").test.labels.tolist() == labels.tolist()


def test_a_wrong_checksum_keeps_nothing(served, tmp_path):
    write_idx(served / "mnist")
    with pytest.raises(InputError, match="checksum"):
        load_data("mnist")
    assert not list(tmp_path.glob("cache/mnist/*"))


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_failed_download_says_what_to_do(name):
    with pytest.raises(InputError, match=r"Cannot download http://127.*404.*--data"):
        load_data(name)


def test_real_mnist_passes_the_published_checksums(served, real_data):
    shutil.copytree(real_data / "mnist", served / "mnist")
    assert len(load_data("mnist").test) == 10000
