import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.tools.demo.fetch import made_once


def test_callers_that_arrive_together_share_one_complete_result(tmp_path):
    calls = []

    def make(path):
        calls.append(path)
        path.write_text("half")
        time.sleep(0.05)
        path.write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda _: made_once(tmp_path / "a/file", make).read_text(), range(8))
        assert list(read) == ["whole"] * 8
    assert len(calls) == 1


def test_an_interrupted_attempt_leaves_nothing_and_the_next_one_starts_afresh(tmp_path):
    def interrupted(path):
        path.mkdir()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made_once(tmp_path / "folder", interrupted)
    assert [path.name for path in tmp_path.iterdir()] == [".folder.lock"]
    (tmp_path / ".folder.partial/folder/debris").mkdir(parents=True)  # as after a SIGKILL
    assert list(made_once(tmp_path / "folder", lambda path: path.mkdir()).iterdir()) == []
