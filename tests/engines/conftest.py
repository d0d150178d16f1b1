import logging
import os

import pytest
import torch

# By default, both engines send usage statistics and probe a public address to learn their own.
os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tiny_checkpoints import Checkpoints  # its imports read the environment

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def engine_log():
    """Starts a plug-in's log afresh, and gives the list that its messages go to."""
    messages, loggers = [], []

    def keep(record):  # a filter, because an engine drops all handlers as it starts
        messages.append(record.getMessage())
        return True

    def watch(log, engine):
        log.__init__(engine)
        loggers.append(logging.getLogger(f"{engine.lower()}.ragtile"))
        loggers[-1].addFilter(keep)
        return messages

    yield watch
    for logger in loggers:
        logger.removeFilter(keep)
