import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from margrave.core import progress
from margrave.data.downloads import PIECE_BYTES, DownloadError, download

CONTENT = random.Random(0).randbytes(10 * PIECE_BYTES)
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Serve CONTENT, and hang up after as many bytes as the server's next allowance."""

    def do_GET(self):
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append(asked)
        start = asked if self.server.ranges else 0
        self.send_response(416 if start >= len(CONTENT) else 206 if start else 200)
        self.send_header("Content-Length", str(len(CONTENT[start:])))
        self.end_headers()
        allowed = self.server.allowances.pop(0) if self.server.allowances else None
        self.wfile.write(CONTENT[start:][:allowed])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.allowances, server.ranges = [], [], True
    server.path = tmp_path / "set" / "file.bin"
    address = f"http://127.0.0.1:{server.server_port}/file.bin"
    server.fetch = lambda: download(address, server.path, MD5)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_broken_download_goes_on_where_it_stopped(server, capsys):
    server.allowances = [2 * PIECE_BYTES, PIECE_BYTES, 0]
    with pytest.raises(DownloadError, match="same command goes on"):
        server.fetch()
    assert not server.path.exists()
    server.fetch()
    assert server.asked == [0, 2 * PIECE_BYTES, 3 * PIECE_BYTES, 3 * PIECE_BYTES]
    assert server.path.read_bytes() == CONTENT and "resuming" in capsys.readouterr().err
    assert list(server.path.parent.iterdir()) == [server.path]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("part", [CONTENT[:99], b"another file", CONTENT, CONTENT * 2], ids=len)
def test_any_old_part_ends_in_the_right_file(server, part, ranges):
    server.ranges = ranges
    server.path.parent.mkdir()
    server.path.with_name("file.bin.part").write_bytes(part)
    server.fetch()
    assert server.path.read_bytes() == CONTENT


def test_progress_is_shown(server, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)
    server.fetch()
    said = capsys.readouterr().err
    assert "(0.2 MB)" in said and "file.bin: 50%" in said
