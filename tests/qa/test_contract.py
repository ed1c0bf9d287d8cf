import pytest

from taskbay.adapters.qa.adapter import QaAdapter
from taskbay.testing.adapters import AdapterContract
from tests.qa.support import CHOICE, GSM8K, HUMANEVAL, MBPP, VERL, write_rows


class TestText(AdapterContract):
    adapter_type = QaAdapter
    secrets = ["SECRET"]
    must_fork = True

    @pytest.fixture
    def source(self, tmp_path):
        return write_rows(tmp_path / "a.jsonl", GSM8K, CHOICE, VERL, {"question": "?", "answer": "SECRET"})


class TestCode(AdapterContract):
    adapter_type = QaAdapter
    secrets = ["SECRET", "70707"]
    must_fork = True
    sandbox = "local"

    @pytest.fixture
    def source(self, tmp_path):
        return write_rows(tmp_path / "a.jsonl", MBPP, HUMANEVAL)

    def choose_injections(self, possible, *, is_right):
        return possible if is_right else possible[-1:]
