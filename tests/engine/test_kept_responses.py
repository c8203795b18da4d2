from vllm_worker.engine.front.responses import KeptResponses


def test_the_least_used_go_first_and_each_with_its_conversation():
    kept = KeptResponses(max_bytes=100_000)
    for number in range(100):
        kept.messages[str(number)], kept.responses[str(number)] = ["word " * 500], "reply"
        assert kept.responses["0"] == "reply"
    assert set(kept.responses) == set(kept.messages) >= {"0", "99"}
    assert len(kept.responses) < 10


def test_a_response_whose_conversation_did_not_fit_is_not_kept():
    kept = KeptResponses(max_bytes=10_000)
    kept.messages["a"], kept.responses["a"] = ["word " * 5000], "reply"
    assert kept.responses.get("a") is None
