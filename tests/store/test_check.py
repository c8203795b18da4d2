import io
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from testbed.made_up_models import (
    INDEX,
    LFS_POINTER,
    SHARDS,
    as_json,
    config,
    custom_model,
    read,
    safetensors,
    tiny_model,
    without,
    write,
)
from vllm_worker.store import Needs
from vllm_worker.store.verify.check import check_files
from vllm_worker.store.verify.damage import find_damage
from vllm_worker.store.verify.fileset import Copy, FileSet, scan


def torch_file():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", bytes(4096))
    return buffer.getvalue()


PLAIN = tiny_model()
BARE = without(PLAIN, INDEX, *SHARDS)
NO_VOCABULARY = without(PLAIN, "tokenizer.json")
BIN = BARE | {"pytorch_model.bin": torch_file(), "training_args.bin": b""}
MISTRAL = {"params.json": b"{}", "tekken.json": b"{}", "consolidated.safetensors": safetensors()}
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "3_Normalize", "type": "sentence_transformers.models.Normalize"},
]
SENTENCE = NO_VOCABULARY | {
    "vocab.txt": b"a",
    "modules.json": as_json(MODULES),
    "1_Pooling/config.json": b"{}",
    "2_Dense/config.json": b"{}",
    "2_Dense/pytorch_model.bin": torch_file(),
}
VISION = PLAIN | {
    "config.json": config(model_type="llava", vision_config={"layers": 1}),
    "preprocessor_config.json": b"{}",
}
OWN_TOKENIZER = NO_VOCABULARY | {
    "tokenizer_config.json": as_json(auto_map={"AutoTokenizer": ["slow.Slow", "fast.Fast"]}),
    "fast.py": b"",
    "odd.tiktoken": b"a 0",
}
SOUND = {
    "sharded": PLAIN,
    "shards without an index": without(PLAIN, INDEX),
    "bin only": BIN,
    "bin beside a leftover index": BIN | {INDEX: PLAIN[INDEX]},
    "old pickle": BARE | {"pytorch_model.bin": b"\x80\x02}."},
    "mistral": MISTRAL,
    "mistral beside a leftover index": BARE | MISTRAL | {INDEX: PLAIN[INDEX]},
    "sentence-transformers": SENTENCE,
    "vision": VISION,
    "sentencepiece": NO_VOCABULARY | {"tokenizer.model": b"\n"},
    "bpe": NO_VOCABULARY | {"vocab.json": b"{}", "merges.txt": b"a b"},
    "only the fast tokenizer's code": OWN_TOKENIZER,
    "no modelling code for a native model": without(custom_model(), "modeling_odd.py"),
    "damage in a file nobody reads": PLAIN | {"results.json": b"{", "logo.png": LFS_POINTER},
}
FAULTY = {
    "config.json is missing": without(PLAIN, "config.json"),
    "config.json is not valid JSON": PLAIN | {"config.json": b'{"a": '},
    "tokenizer_config.json is empty": PLAIN | {"tokenizer_config.json": b""},
    "tokenizer.json is missing": NO_VOCABULARY,
    "merges.txt is missing": NO_VOCABULARY | {"vocab.json": b"{}"},
    "chat_template.jinja is a Git LFS pointer": PLAIN | {"chat_template.jinja": LFS_POINTER},
    f"{SHARDS[0]} is missing (named in": without(PLAIN, SHARDS[0]),
    f"{SHARDS[1]} is missing": without(PLAIN, SHARDS[1], INDEX),
    "its header describes": PLAIN | {SHARDS[0]: PLAIN[SHARDS[0]][:-1]},
    "no valid safetensors header": PLAIN | {SHARDS[0]: b"<html>Bad gateway</html>"},
    "no usable weight_map": PLAIN | {INDEX: as_json(weight_map={"a": "../../x.safetensors"})},
    "there are no weights": BARE,
    "pytorch_model.bin is cut short": BIN | {"pytorch_model.bin": torch_file()[:-200]},
    "1_Pooling/config.json is missing": without(SENTENCE, "1_Pooling/config.json"),
    "preprocessor_config.json is missing": without(VISION, "preprocessor_config.json"),
    "helper.py is missing (imported by configuration_odd.py": without(custom_model(), "helper.py"),
    "fast.py is missing": without(OWN_TOKENIZER, "fast.py"),
    "unknown to this vLLM": PLAIN | {"config.json": config(model_type="x", architectures=["X"])},
    "only as GGUF": {"model.Q4_K_M.gguf": b"GGUF"},
}


@pytest.mark.parametrize("layout", SOUND)
def test_a_sound_layout_raises_no_alarm(machine, caplog, layout):
    models = machine.resolve(
        MODEL_NAME=write(machine.root / "m", SOUND[layout]), TRUST_REMOTE_CODE="true"
    )
    assert models.weight_files
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("fault", FAULTY)
def test_a_fault_is_named(machine, fault):
    folder = write(machine.root / "m", FAULTY[fault])
    assert fault in machine.refusal(MODEL_NAME=folder, TRUST_REMOTE_CODE="true").message


def test_all_faults_are_reported_at_once(machine):
    files = without(custom_model(), "tokenizer.json", "helper.py", SHARDS[0])
    folder = write(machine.root / "m", files | {SHARDS[1]: LFS_POINTER})
    (folder / SHARDS[0]).symlink_to("../blobs/gone")
    adapters = as_json([{"name": "a", "path": str(machine.root / "adaptor")}]).decode()
    error = machine.refusal(MODEL_NAME=folder, LORA_MODULES=adapters)
    for part in ("tokenizer.json", "helper.py", "dead link", "LFS", "not trusted", "adaptor"):
        assert part in error.message


@pytest.mark.parametrize(
    "files",
    [
        BARE | {"transformer/weights.safetensors": safetensors()},
        PLAIN | {"config.json": as_json(layers=2)},
        NO_VOCABULARY | {"rwkv_vocab_v2.dat": b"a"},
    ],
)
def test_an_unknown_layout_passes_with_a_warning(machine, caplog, files):
    models = machine.resolve(MODEL_NAME=write(machine.root / "m", files))
    assert read(models.flags["model"]) == files
    assert "unknown to us" in caplog.text


def test_broken_weights_are_hidden_when_another_format_is_whole(machine):
    folder = write(machine.root / "m", without(PLAIN, SHARDS[0]) | BIN)
    view = read(machine.resolve(MODEL_NAME=folder).flags["model"])
    assert "pytorch_model.bin" in view
    assert not [name for name in view if "safetensors" in name]
    assert SHARDS[0] in machine.refusal(MODEL_NAME=folder, LOAD_FORMAT="safetensors").message


def test_what_the_settings_do_not_use_is_not_demanded(machine):
    folder = write(machine.root / "m", {"config.json": VISION["config.json"]})
    models = machine.resolve(MODEL_NAME=folder, LOAD_FORMAT="dummy", SKIP_TOKENIZER_INIT="true")
    assert models.weight_files == []


def test_a_model_without_a_chat_template_is_known_as_such(machine):
    folder = write(machine.root / "m", PLAIN | {"tokenizer_config.json": b"{}"})
    assert not machine.resolve(MODEL_NAME=folder).has_chat_template
    write(folder, {"chat_template.jinja": b"{{ messages }}"})
    assert machine.resolve(MODEL_NAME=folder).has_chat_template


KEYS = st.sampled_from(
    ["auto_map", "AutoConfig", "architectures", "model_type", "weight_map", "data_offsets", "path",
     "type", "quantization_config", "quant_method", "text_config", "vision_config"]
)  # fmt: skip
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(["a.B", "a--b.C", "../x.Y"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
QUICK = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@QUICK
@given(JSON, st.sampled_from(["config.json", "tokenizer_config.json", "modules.json", INDEX]))
def test_no_json_makes_the_check_crash_or_leave_the_folder(tmp_path, content, name):
    folder = write(tmp_path, PLAIN | {"modules.json": b"[]", name: as_json([content])[1:-1]})
    needs = Needs(trust_remote_code=True, quantization="awq", architectures=frozenset("X"))
    findings = check_files(FileSet([Copy("folder", folder, scan(folder))]), needs)
    assert not [used for used in findings.used if ".." in used.split("/") or used[0] == "/"]


@QUICK
@given(st.integers(0, len(safetensors(size=64)) - 1), JSON)
def test_every_truncation_and_false_header_is_damage(tmp_path, length, header):
    path = tmp_path / "model.safetensors"
    text = as_json([header])[1:-1]
    for content in (safetensors(size=64)[:length], (len(text) + 1).to_bytes(8, "little") + text):
        path.write_bytes(content)
        assert find_damage(path.name, path)
