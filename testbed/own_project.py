"""What a user adds to the folder that `init` writes: a module, a data file and a requirement."""

from pathlib import Path

REQUIREMENTS = "inflection\nrunpod\n"
_HANDLER = """
import logging

import vllm_worker
from countries import question_about

logging.basicConfig(level=logging.INFO)


async def handler(job):
    vllm_worker.annotate(plan="gold")
    logging.getLogger(__name__).info("my own line")
    request = {"prompt": question_about(job["input"]["country"]), "max_tokens": 4}
    request |= {"temperature": 0, "user": job["input"].get("user")}
    reply = await vllm_worker.generate(request)
    return {"answer": reply["choices"][0]["text"]}


if __name__ == "__main__":
    vllm_worker.start(handler)
"""
_MODULE = """
from pathlib import Path

import inflection


def question_about(country):
    pattern = (Path(__file__).parent / "data" / "question.txt").read_text()
    return pattern.format(inflection.titleize(country))
"""
CHECKS = '{"input": {"country": "france"}, "expect": "Paris"}\n'


def add_own_code(folder: Path) -> None:
    (folder / "data").mkdir()
    for name, text in {
        "handler.py": _HANDLER,
        "countries.py": _MODULE,
        "data/question.txt": "The capital of {} is",
        "requirements.txt": REQUIREMENTS,
        "checks.jsonl": CHECKS,
        ".env": "DB_PASSWORD=hunter2",
    }.items():
        (folder / name).write_text(text)
