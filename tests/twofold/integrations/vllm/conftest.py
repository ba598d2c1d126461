import logging

import pytest

pytest.register_assert_rewrite("tests.twofold.integrations.vllm.engines")


@pytest.fixture
def log(monkeypatch):
    """The plug-in's messages. A filter sees them, as vLLM resets the handlers."""
    messages = []
    filters = [lambda record: messages.append(record.getMessage()) or True]
    monkeypatch.setattr(logging.getLogger("vllm.twofold"), "filters", filters)
    return messages
