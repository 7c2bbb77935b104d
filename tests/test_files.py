import os
import stat

import pytest

from gems_core.errors import ConfigError
from gems_core.files import make_private_folder, update_versioned, write_atomically


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def no_umask():
    usual = os.umask(0)
    yield
    os.umask(usual)


def test_only_their_owner_can_write_to_new_folders_and_stored_files(tmp_path, no_umask):
    tmp_path.chmod(0o770)
    folder = tmp_path / "cache" / "tuning"
    make_private_folder(folder)
    make_private_folder(folder)
    update_versioned(folder / "table.json", "gems-tuning", 1, {})
    assert [mode(path) for path in (tmp_path, folder.parent, folder)] == [0o770, 0o755, 0o755]
    assert mode(folder / "table.json") == 0o644


@pytest.mark.parametrize("kept", [0o600, 0o664, 0o755])
def test_a_rewritten_file_keeps_its_mode_and_its_symlink(tmp_path, kept):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to("file")
    write_atomically(link, b"old")
    file.chmod(kept)
    write_atomically(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), mode(file)) == (True, b"new", kept)
    assert set(tmp_path.iterdir()) == {file, link}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_that_root_rewrites_keeps_its_owner(tmp_path):
    (file := tmp_path / "file").touch()
    os.chown(file, 1234, 5678)
    write_atomically(file, b"new")
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("target", ["pipe", "link"])
def test_a_symlink_to_anything_but_a_file_is_refused(tmp_path, target):
    os.mkfifo(tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(ConfigError, match="not a regular file"):
        write_atomically(link, b"new")
    assert link.is_symlink() and (tmp_path / "pipe").is_fifo()
