"""Serve a directory on loopback with the read requests of S3, and with injected faults."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE_SIZE = 7


def _compute_etag(path):
    return f'"{hashlib.md5(path.read_bytes()).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", headers=(), sent_length=None):
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), *headers):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent_length])
        self.close_connection = sent_length is not None

    def _send_error(self, status, code):
        self._send(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def _send_listing(self, bucket, query):
        prefix = query.get("prefix", [""])[0]
        directory = bucket / prefix
        children = sorted(directory.iterdir()) if directory.is_dir() else []
        start = int(query.get("continuation-token", [0])[0])
        entries = [
            f"<CommonPrefixes><Prefix>{escape(prefix + child.name)}/</Prefix></CommonPrefixes>"
            if child.is_dir()
            else f"<Contents><Key>{escape(prefix + child.name)}</Key><ETag>{_compute_etag(child)}</ETag>"
            f"<Size>{child.stat().st_size}</Size></Contents>"
            for child in children[start : start + PAGE_SIZE]
        ]
        if start + PAGE_SIZE < len(children):
            token = f"<NextContinuationToken>{start + PAGE_SIZE}</NextContinuationToken>"
            entries.append(f"<IsTruncated>true</IsTruncated>{token}")
        self._send(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def do_GET(self):
        url = urlsplit(self.path)
        path = self.server.root / unquote(url.path).strip("/")
        is_object_read = self.command == "GET" and path.is_file()
        fault = "disconnect" if self.server.is_down else is_object_read and self.server.take_fault()
        if fault == "disconnect":
            self.close_connection = True
        elif fault in ("unavailable", "denied"):
            self._send_error(
                *{"unavailable": (503, "ServiceUnavailable"), "denied": (403, "AccessDenied")}[fault]
            )
        elif "list-type" in url.query:
            self._send_listing(path, parse_qs(url.query))
        elif path.is_dir() and "Authorization" not in self.headers:  # the index page of a web server
            links = [f'<a href="{quote(child.name)}{"/" * child.is_dir()}">.</a>' for child in path.iterdir()]
            self._send(200, "".join(links).encode(), [("Content-Type", "text/html")])
        elif not path.is_file():
            self._send_error(
                *(403, "AccessDenied") if self.server.denies_missing_keys else (404, "NoSuchKey")
            )
        else:
            body, status = path.read_bytes(), 200
            if "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                if first >= len(body):
                    return self._send_error(416, "InvalidRange")
                body, status = body[first : last + 1], 206
            if is_object_read:
                self.server.reads.append((path.name, len(body)))
            self._send(status, body, [("ETag", _compute_etag(path))], len(body) // 2 if fault else None)

    do_HEAD = do_GET


class ObjectServer(ThreadingHTTPServer):
    """Each subdirectory of `root` is a bucket. Object reads first consume `faults`."""

    request_queue_size = 128
    denies_missing_keys = False  # as S3 does if listing is allowed only under a prefix

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reads = []  # (file name, byte count)
        self.faults = []  # of "disconnect", "truncate", "unavailable" and "denied"
        self.is_down = False
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def take_fault(self):
        with self._lock:
            return self.faults.pop(0) if self.faults else None

    def handle_error(self, *_):
        pass
