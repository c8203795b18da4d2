import json
import re

import pytest

from testbed.harness import ROOT
from tests.features.support import printed_by

BLOCKS = re.findall(r"```json\n(.*?)```", (ROOT / "docs/jobs.md").read_text("utf-8"), re.DOTALL)
EXAMPLES = list(zip(map(json.loads, BLOCKS[::2]), map(json.loads, BLOCKS[1::2]), strict=True))


def shortened(actual, shown):
    """`actual` without the keys that the page leaves out."""
    if isinstance(actual, dict) and isinstance(shown, dict):
        return {key: shortened(actual[key], shown[key]) for key in shown if key in actual}
    if isinstance(actual, list) and isinstance(shown, list) and len(actual) == len(shown):
        return list(map(shortened, actual, shown))
    return actual


@pytest.mark.parametrize(("request_body", "shown"), EXAMPLES)
def test_each_example_gives_the_reply_shown(endpoint, request_body, shown):
    assert shortened(endpoint.runsync(request_body["input"]), shown) == shown


def test_the_example_of_tool_calls(endpoint):
    assert re.match(
        r'temperature\(.*"Paris".*\) = 14', printed_by(endpoint, "examples/tool_calls.py"), re.S
    )
