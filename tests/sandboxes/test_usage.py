from taskbay.sandboxes.usage import bytes_changed


def test_a_file_with_many_links_takes_its_room_once(tmp_path):
    (tmp_path / "first").write_bytes(b"x" * 2**20)
    for number in range(9):
        (tmp_path / str(number)).hardlink_to(tmp_path / "first")
    assert 2**20 <= bytes_changed(tmp_path, 0) < 2**21
