"""Every family of models, against transformers and PEFT.

`make parity` runs this on whatever .venv has, a GPU included. DTYPE picks the type.
"""

import pytest

from tests.parity.comparison import assert_parity
from tests.parity.families import FAMILIES


@pytest.mark.engine
@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_logprobs_are_the_references(name, tmp_path):
    assert_parity(name, tmp_path)
