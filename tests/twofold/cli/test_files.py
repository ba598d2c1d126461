import os
import resource

import pytest

from twofold.cli.files import require_savable, save


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_and_the_mode_are_kept(tmp_path, link):
    real, alias = tmp_path / "real", tmp_path / "alias"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link(real, alias)
    save(alias, b"new")
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o640)
    assert alias.samefile(real)
    assert sorted(os.listdir(tmp_path)) == ["alias", "real"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "x").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"cannot write {path}: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
        try:
            save(path, bytes(100))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["x"])


@pytest.mark.parametrize("target", ["missing/x", "link", "."])
def test_a_link_that_leads_to_no_file_is_refused_before_the_work(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(ValueError, match="--json must be a file that can be written"):
        require_savable("--json", tmp_path / "link")
