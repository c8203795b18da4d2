"""Log set-up, and the masking of secrets in any text that leaves the process."""

import logging
import re
import sys

from vllm_worker import environment

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|SECRET_KEY)$")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
# Masking anything shorter would garble ordinary words.
_SHORTEST_SECRET = 8


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper()))


def mask_secrets(text: str) -> str:
    for name, value in environment.read().items():
        if is_secret(name):
            value = value.strip(" \t\r\n'\"")
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, "***")
    return _URL_CREDENTIALS.sub("***", text)


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask_secrets(super().format(record))


def configure_logging() -> None:
    """Send this package's log to stderr, which leaves stdout to results."""
    logger = logging.getLogger("vllm_worker")
    if logger.handlers:
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_MaskingFormatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
