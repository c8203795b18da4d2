"""One family against transformers and PEFT. `make parity` has all of them."""

import pytest

from tests.parity.comparison import assert_parity


@pytest.mark.engine
def test_a_sharded_model_with_scaled_rope_and_two_adapters_gives_the_references_logprobs(tmp_path):
    assert_parity("llama", tmp_path)
