from collections.abc import Callable

import pytest

from vllm_worker.errors import Blame, WorkerError
from vllm_worker.settings import Settings, load_settings
from vllm_worker.vllm_facts.facts import Facts, load_facts


@pytest.fixture(scope="session")
def facts() -> Facts:
    return load_facts()


@pytest.fixture(scope="session")
def load(facts: Facts) -> Callable[..., Settings]:
    return lambda **variables: load_settings({"MODEL_NAME": "org/model", **variables}, facts)


@pytest.fixture(scope="session")
def refusal(load: Callable[..., Settings]) -> Callable[..., str]:
    def message(**variables: str) -> str:
        with pytest.raises(WorkerError) as caught:
            load(**variables)
        assert (caught.value.code, caught.value.blame) == ("invalid_settings", Blame.DEPLOYMENT)
        return caught.value.message

    return message
