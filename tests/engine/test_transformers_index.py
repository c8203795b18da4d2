import subprocess
import sys

from vllm_worker.engine.patches.transformers_index import index_file, save_index

IMPORT = """
import pathlib, sys
from vllm_worker.engine.patches.transformers_index import use_index

opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
use_index(pathlib.Path(sys.argv[1]))
import transformers, transformers.models
print(any(path.endswith("modeling_bert.py") for path in opened), sorted(dir(transformers)))
"""


def scanned_and_names(folder):
    command = [sys.executable, "-c", IMPORT, str(folder)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(" ", 1)


def test_the_index_replaces_the_scan_and_a_damaged_one_is_passed_over(tmp_path):
    save_index(tmp_path)
    scanned, names = scanned_and_names(tmp_path)
    assert scanned == "False"
    assert "LlamaConfig" in names
    index_file(tmp_path).write_bytes(index_file(tmp_path).read_bytes()[:1000])
    assert scanned_and_names(tmp_path) == ["True", names]
