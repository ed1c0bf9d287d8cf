from pathlib import Path

import pytest
from taskbay_quiz import QuizAdapter

from taskbay.adapters.contract import AdapterContract


class TestQuiz(AdapterContract):
    adapter_type = QuizAdapter
    secrets = ("piano", "towel")

    @pytest.fixture
    def source(self):
        return Path(__file__).with_name("riddles.jsonl")
