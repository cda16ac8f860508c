import os
import re

import pytest
from pydantic import ValidationError

from rendezvous import Settings
from rendezvous.server.storages import read_password, reread_password


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"etcd_user": "rdzv"}, "--etcd-user needs a password"),
        ({"etcd_user": "rdzv", "etcd_password": "\n"}, "--etcd-user needs a password"),
        ({"etcd_user": "rdzv:s3cret"}, "the password goes in --etcd-password-file"),
        ({"etcd_password": "s3cret"}, "needs --etcd-user"),
        ({"etcd_password_file": "file"}, "--etcd-password-file needs --etcd-user"),
        ({"etcd": None, "etcd_user": "rdzv", "etcd_password": "s3cret"}, "--etcd-user needs --etcd"),
        ({"etcd": "http://rdzv:s3cret@127.0.0.1"}, "use --etcd-user and --etcd-password-file"),
    ],
)
def test_a_mistake_is_named_without_the_password(settings, told):
    with pytest.raises(ValidationError, match=re.escape(told)) as caught:
        Settings(**{"etcd": "127.0.0.1"} | settings)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("text", [" a b ", " a b \n", " a b \r\n", "\ufeff a b \r\n\r\n"])
def test_a_password_loses_only_its_line_ends(tmp_path, text):
    (path := tmp_path / "password").write_bytes(text.encode())
    assert read_password(path) == reread_password(path) == " a b "


@pytest.mark.parametrize(
    ("settings", "mebibytes"),
    [({}, 4096), ({"etcd": "127.0.0.1"}, 256), ({"etcd": "127.0.0.1", "max_total_bytes": "4GiB"}, 4096)],
)
def test_on_etcd_the_default_total_is_an_eighth_of_its_quota(settings, mebibytes):
    assert Settings(**settings).limits(descriptors=1000).max_total_bytes == mebibytes * 2**20


def test_a_pipe_or_a_missing_file_is_not_read_again(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert reread_password(tmp_path / "pipe") is reread_password(tmp_path / "missing") is None
