import errno
import os

import pytest

from offbeat.storage.files import StorageError, publish_folder, write_once


def test_a_file_system_without_hard_links_is_named_as_the_cause(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr("os.link", refuse)
    with pytest.raises(StorageError, match="has no hard links"):
        write_once(tmp_path / "run.json", b"{}")
    assert list(tmp_path.iterdir()) == []


def stage(folder, content):
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "weights").write_bytes(content)
    return folder


def test_a_folder_is_synced_whole_before_it_appears_and_its_name_after(tmp_path, monkeypatch):
    staged, path, synced = stage(tmp_path / ".staged", b"1"), tmp_path / "model", set()
    monkeypatch.setattr("os.fsync", lambda descriptor: synced.add((os.fstat(descriptor).st_ino, path.exists())))
    publish_folder(staged, path)
    assert (list(tmp_path.iterdir()), (path / "inner" / "weights").read_bytes()) == ([path], b"1")
    before = {(each.stat().st_ino, False) for each in (path, path / "inner", path / "inner" / "weights")}
    assert synced == {*before, (tmp_path.stat().st_ino, True)}


def test_a_folder_is_published_over_an_empty_one_but_not_over_a_full_one(tmp_path):
    (path := tmp_path / "model").mkdir()
    publish_folder(stage(tmp_path / ".first", b"1"), path)
    with pytest.raises(OSError, match=r"not empty|exists"):
        publish_folder(stage(tmp_path / ".second", b"2"), path)
    assert (path / "inner" / "weights").read_bytes() == b"1"
