"""An answer that is not the file, or not the whole listing, is never taken for it."""

import gzip
from itertools import count

import pytest

import shardstream as ss
from shardstream.storage import waiting
from tests.support import servers
from tests.support.corpora import write_corpus, write_lines

s3, web = servers.s3, servers.web


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(waiting, "pause", lambda seconds: None)


def ending_by_closing(site, target, cut):
    """A `meddle` that sends `target` with no length, and only half of it the `cut`th time."""
    seen = count()

    def answer(request):
        if request.path != target:
            return None
        status, headers, body = servers.file_answer(request, site)
        request.close_connection = True
        body = body[: len(body) // 2] if next(seen) == cut else body
        return status, headers | {"Content-Length": None}, body

    return answer


@pytest.mark.parametrize("cut", range(4))
@pytest.mark.parametrize("target", ["/", "/00000.txt"])
def test_a_body_with_no_length_that_is_cut_short(web, target, cut):
    rows = write_corpus(web.folder, files=10, count=5)
    web.ranges, web.meddle = False, ending_by_closing(web, target, cut)
    assert list(ss.open(f"{web.url}/")) == rows


@pytest.mark.parametrize("how", ["gzip", "in parts", "unquoted"])
def test_a_subfolders_page_is_read_whole(web, how):
    rows = write_corpus(web.folder / "a", files=1) + write_corpus(web.folder / "b", files=3)

    def answer(request):
        if request.path != "/b/":
            return None
        _, _, page = servers.file_answer(request, web)
        if how == "gzip":
            return 200, {"Content-Encoding": "gzip"}, gzip.compress(page)
        if how == "unquoted":  # As minifiers write it.
            return 200, {}, page.replace(b'"', b"")
        if not request.headers["Range"]:
            return None
        start = int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])
        if not (part := page[start : start + 50]):
            return 416, {}, b""
        return 206, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/*"}, part

    web.meddle = answer
    assert list(ss.open(web.url)) == rows


@pytest.mark.parametrize(
    ("status", "headers", "body"),
    [
        (202, {}, b""),
        (300, {}, b"Choose one\n"),
        (302, {}, b"Moved\n"),
        (304, {}, b""),
        (416, {"Content-Range": "bytes */2"}, b""),
    ],
)
def test_an_answer_that_is_not_the_file(web, status, headers, body):
    write_lines(web.folder / "a.txt", ["a"])
    web.meddle = lambda r: r.path == "/b.txt" and (status, headers, body)
    with pytest.raises(ss.StorageError, match=rf"b.txt failed.*HTTP {status}"):
        ss.open([f"{web.url}/a.txt", f"{web.url}/b.txt"])


def test_a_whole_file_that_is_labelled_as_the_range(web):
    (web.folder / "a.txt").write_bytes(b"a\nb\nc\n")
    web.meddle = lambda r: (*servers.file_answer(r, web)[:2], b"a\nb\nc\n")
    with pytest.raises(ss.StorageError, match="more than the range"):
        ss.open(f"{web.url}/a.txt")


def test_a_content_encoding_that_is_no_compression(web):
    write_lines(web.folder / "a.txt", ["a", "b"])

    def answer(request):
        status, headers, body = servers.file_answer(request, web)
        headers |= {"Content-Encoding": "UTF-8", "Transfer-Encoding": "chunked"}
        return (
            status,
            headers | {"Content-Length": None},
            b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body),
        )

    web.meddle = answer
    assert list(ss.open(f"{web.url}/a.txt")) == ["a", "b"]


@pytest.mark.parametrize("answer", [(404, {}, b""), (200, {}, b""), (200, {}, b"<p>Sorry</p>")])
def test_a_bucket_listing_whose_second_page_is_lost(s3, answer):
    rows = write_corpus(s3.folder, files=2)
    answers = [answer]
    size = (s3.folder / "00000.txt").stat().st_size
    page = "<ListBucketResult><IsTruncated>{}</IsTruncated>{}<Contents><Key>{}</Key><Size>{}</Size>"
    page += "</Contents></ListBucketResult>"

    def in_pages(request):
        if "list-type=2" not in request.path:
            return None
        if "continuation-token" not in request.path:
            token = "<NextContinuationToken>1</NextContinuationToken>"
            return 200, {}, page.format("true", token, "00000.txt", size).encode()
        last = page.format("false", "", "00001.txt", (s3.folder / "00001.txt").stat().st_size)
        return answers.pop() if answers else (200, {}, last.encode())

    s3.meddle = in_pages
    assert list(ss.open(s3.url, storage_options=s3.storage_options)) == rows
    assert not answers


def test_a_version_of_an_object_is_not_exchanged_for_the_latest(s3):
    write_lines(s3.folder / "a.txt", ["the latest"])
    with pytest.raises(ss.UsageError, match="version_aware"):
        ss.open(f"{s3.url}/a.txt?versionId=1", format="text", storage_options=s3.storage_options)


def test_a_manifest_is_not_refreshed_from_its_urls_less_their_queries(web, tmp_path):
    write_lines(web.folder / "a.txt", ["the latest"])
    web.meddle = lambda r: r.path.endswith("?version=1") and (200, {}, b"the first\n")
    path = ss.index(f"{web.url}/a.txt?version=1", tmp_path / "a.manifest").path
    before = (tmp_path / "a.manifest").read_bytes()
    with pytest.raises(ss.UsageError, match=r"a.txt#.* had a query"):
        ss.index(path)
    assert (tmp_path / "a.manifest").read_bytes() == before

    path = ss.index(f"{web.url}/a.txt?download=true", tmp_path / "b.manifest").path
    assert list(ss.open(ss.index(path))) == ["the latest"]
