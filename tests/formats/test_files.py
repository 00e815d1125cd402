import shardstream as ss


def test_each_file_is_an_element(tmp_path):
    contents = {"a.png": b"\x89PNG\0", "b/empty": b"", "c.txt": b"\xef\xbb\xbftwo\nlines\n"}
    (tmp_path / "b").mkdir()
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    ds = ss.open(tmp_path, format="files")
    assert list(ds) == [{"path": str(tmp_path / n), "data": data} for n, data in contents.items()]
    assert list(ds.select("data")[[2, 2]]) == [{"data": contents["c.txt"]}] * 2
