"""The README's commands work, and the docs agree with the code."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.harness import ROOT, native_text, worker_environment
from tests.support import Process, free_port
from vllm_worker.codes import Code

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README_COMMANDS = re.findall(r"```sh\n(.*?)\n```", PAGES[0].read_text(), re.DOTALL)
SOURCE = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
# The reply ends after a few tokens, where the job leaves it 100.
DEFAULT_MODEL = {"MODEL_NAME": None, "OVERRIDE_GENERATION_CONFIG": '{"max_new_tokens": 8}'}


def readme_command(word, port=8000):
    [command] = [line for line in README_COMMANDS if word in line]
    here = command.replace(".venv/bin", str(Path(sys.executable).parent))
    return shlex.split(here.replace("8000", str(port)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []


def test_troubleshooting_has_the_codes_that_the_source_has():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    documented = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    assert documented == set(Code)
    assert [code for code in Code if f"Code.{code.name}" not in SOURCE] == []
    assert re.findall(r'(?:WorkerError|refuse)\(\s*"\w+"', SOURCE) == []


def test_make_run_is_the_bare_local_run():
    plan = subprocess.run(
        [*readme_command("make run"), "--dry-run", "--no-print-directory", "ARGS="],
        cwd=ROOT,
        check=True,
        capture_output=True,
        text=True,
    )
    assert plan.stdout.split()[-3:] == [".venv/bin/python", "handler.py", "--test_input"]


@pytest.mark.engine
def test_the_readmes_own_job_generates_text_with_a_quiet_log_at_a_terminal():
    command = readme_command("--test_input")
    ours, terminal = pty.openpty()
    environ = worker_environment(**DEFAULT_MODEL)
    done = subprocess.run(command, env=environ, cwd=ROOT, stdout=subprocess.PIPE, stderr=terminal)
    assert native_text(json.loads(done.stdout)["output"]).strip()
    log = os.read(ours, 2**16).decode()
    assert ("loading" in log, "ready in" in log, "with config" in log) == (True, True, False)
    assert log.count("WARNING") == 1  # that it runs on a CPU


@pytest.mark.engine
def test_the_readmes_local_endpoint_answers_its_curl():
    port = free_port()
    with Process(readme_command("worker serve", port), **DEFAULT_MODEL) as serve:
        serve.wait_log("ready in")
        curl = [*readme_command("curl", port), "--noproxy", "*"]
        reply = json.loads(subprocess.run(curl, check=True, capture_output=True).stdout)
        assert reply["status"] == "COMPLETED"
        assert native_text(reply["output"]).strip()
        serve.popen.terminate()
        assert serve.wait(30) == 0
