import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.model import InfraError
from taskbay.sandboxes.oci.users import User, find_user, image_user

PASSWD = b"root:x:0:0::/root:/bin/sh\n+\nbad:x:y:1::/:\nann:x:1000:100::/home/ann:/bin/sh\n"
GROUP = b"users:x:100:\nstaff:x:50:bob,ann\n"


@pytest.mark.parametrize(
    ("user", "ids"),
    [
        ("", (0, 0, (0,), "/root")),
        ("ann", (1000, 100, (100, 50), "/home/ann")),
        ("1000", (1000, 100, (100, 50), "/home/ann")),
        ("ann:staff", (1000, 50, (50,), "/home/ann")),
        ("7", (7, 0, (0,), "/")),
        ("7:8", (7, 8, (8,), "/")),
    ],
)
def test_users_are_found_as_docker_finds_them(user, ids):
    assert find_user(user, PASSWD, GROUP) == User(**dict(zip(User.model_fields, ids, strict=True)))


@pytest.mark.parametrize("user", ["bob", "bad", "ann:wheel", "-1", "4294967296"])
def test_an_unknown_name_is_an_error(user):
    with pytest.raises(InfraError, match="the image has no"):
        find_user(user, PASSWD, GROUP)


@given(st.text("r:0919\n,x²\0", max_size=60).map(str.encode) | st.binary())
def test_root_is_found_whatever_the_files_hold(database):
    assert find_user("root", database, database).uid == 0


def test_a_link_to_the_hosts_users_is_not_followed(tmp_path):
    (tmp_path / "host").write_bytes(PASSWD)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc" / "passwd").symlink_to(tmp_path / "host")
    with pytest.raises(InfraError, match="no user 'ann'"):
        image_user("ann", [tmp_path])
