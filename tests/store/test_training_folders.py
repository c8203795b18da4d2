"""Folders as training tools leave them: served, or refused with the file and the fix."""

import json

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from testbed.made_up_models import (
    INDEX,
    REPO,
    SHARDS,
    as_json,
    cache,
    config,
    read,
    tensors,
    tiny_model,
    without,
    write,
)
from testbed.real_models import write_adapter
from vllm_worker.cli import main
from vllm_worker.system.text import parse_loose_json

SIZES = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 8}
SHAPES = {"model.embed_tokens.weight": [8, 4], "model.layers.0.mlp.down_proj.weight": [4, 6]}
BARE = without(tiny_model(), INDEX, *SHARDS) | {"config.json": config(**SIZES)}
WHOLE = {"model.safetensors": tensors(SHAPES)}
HALVES = {name: tensors(dict([item])) for name, item in zip(SHARDS, SHAPES.items(), strict=True)}
PLAIN = BARE | WHOLE
INDEXED = BARE | HALVES | {INDEX: as_json(weight_map=dict(zip(SHAPES, SHARDS, strict=True)))}
OLD_INDEX = as_json(weight_map={n: f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)})
LORA = "base_model.model.model.layers.0.mlp.down_proj.lora_"
PEFT = {"r": 2, "lora_alpha": 4, "target_modules": ["down_proj"]}
ADAPTER = {
    "adapter_config.json": as_json(**PEFT, base_model_name_or_path=REPO),
    "adapter_model.safetensors": tensors({f"{LORA}A.weight": [2, 6], f"{LORA}B.weight": [4, 2]}),
}
BIN = {"pytorch_model.bin": b"\x80\x02}."}


def edited(**changes):
    return {"config.json": config(**SIZES | changes)}


def parsed(files):
    return {n: json.loads(c.decode()) if n.endswith(".json") else c for n, c in files.items()}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


SERVED = {
    "trailing comma": (PLAIN | {"generation_config.json": b'{"eos_token_id": 2, // end\n}'}, PLAIN),
    "ruined optional file": (
        PLAIN | {"generation_config.json": b"{"},
        without(PLAIN, "generation_config.json"),
    ),
    "byte-order mark": (PLAIN | {"config.json": b"\xef\xbb\xbf" + PLAIN["config.json"]}, PLAIN),
    "UTF-16": (
        PLAIN | {"tokenizer.json": PLAIN["tokenizer.json"].decode().encode("utf-16")},
        PLAIN,
    ),
    "FSDP's name": (PLAIN | edited(architectures=["FSDPLlamaForCausalLM"]), PLAIN),
    "resized embeddings": (PLAIN | edited(vocab_size=7), PLAIN),
    "merged beside its adapter": (PLAIN | ADAPTER, PLAIN),
    "a value head": (PLAIN | {"value_head.safetensors": tensors({"v_head.weight": [4]})}, PLAIN),
    "a variant": (PLAIN | {"model.fp16.safetensors": tensors(SHAPES)}, PLAIN),
    "a shard of an older save": (PLAIN | without(HALVES, SHARDS[1]), PLAIN),
    "stale index": (BARE | HALVES | {INDEX: OLD_INDEX}, BARE | HALVES),
    "stale index of one file": (PLAIN | {INDEX: OLD_INDEX}, PLAIN),
    "stale index of pickles": (
        BARE | BIN | {"pytorch_model.bin.index.json": OLD_INDEX.replace(b"safetensors", b"bin")},
        BARE | BIN,
    ),
}


@pytest.mark.parametrize("case", SERVED)
def test_a_folder_whose_meaning_is_clear_is_repaired_in_the_view_alone(machine, caplog, case):
    files, meant = SERVED[case]
    folder = write(machine.root / "m", files)
    assert parsed(read(machine.resolve(MODEL_NAME=folder).flags["model"])) == parsed(meant)
    assert read(folder) == files
    assert "WARNING" in caplog.text


@pytest.mark.parametrize("case", ["stale index", "merged beside its adapter", "FSDP's name"])
def test_the_same_goes_for_a_repo(machine, hub, case):
    files, meant = SERVED[case]
    hub.publish(REPO, files)
    for _ in range(2):
        assert parsed(read(machine.resolve().flags["model"])) == parsed(meant)


def test_layers_that_only_the_index_omits_are_not_missing(machine):
    both = {f"model.layers.{number}.mlp.down_proj.weight": [4, 6] for number in (0, 1)}
    files = INDEXED | edited(num_hidden_layers=2) | {SHARDS[1]: tensors(both)}
    models = machine.resolve(MODEL_NAME=write(machine.root / "m", files))
    assert [path.name for path in models.weight_files] == SHARDS


RUN = {n: c for step in (500, 1000, 1500) for n, c in under(f"checkpoint-{step}", PLAIN).items()}
RANKS = {f"{kind}_world_size_2_rank_{n}.pt": b"\x80" for kind in ("model", "optim") for n in (0, 1)}
REFUSED = {
    "ZeRO-3": (BARE | {"model.safetensors": tensors(dict.fromkeys(SHAPES, (0,)))}, "zero_to_fp32"),
    "compiled": (BARE | {"model.safetensors": tensors({"_orig_mod.a": [1]})}, "torch.compile"),
    "another width": (
        PLAIN | edited(hidden_size=5),
        "has 4 for hidden_size, but config.json has 5",
    ),
    "layers short": (PLAIN | edited(num_hidden_layers=2), "has 1 for num_hidden_layers"),
    "shards of another width": (INDEXED | edited(intermediate_size=7), f"{SHARDS[1]} has 6 for"),
    "shards with layers short": (INDEXED | edited(num_hidden_layers=2), "has 1 for num_hidden"),
    "two saves": (PLAIN | HALVES, "Remove the older one"),
    "a run": (RUN, "checkpoint-1500?"),
    "a run with a config": (RUN | BARE, "checkpoint-1500?"),
    "a run with a merged model": (RUN | under("merged", PLAIN), "merged?"),
    "torchtune's epochs": (under("epoch_9", PLAIN) | under("epoch_10", PLAIN), "epoch_10?"),
    "verl": (RANKS | under("huggingface", BARE), "verl.model_merger"),
    "verl with a config": (RANKS | BARE, "verl.model_merger"),
    "FSDP": (BARE | {"pytorch_model_fsdp_0/__0_0.distcp": b"0"}, "accelerate merge-weights"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_is_refused_with_the_fix(machine, case):
    files, words = REFUSED[case]
    assert words in str(machine.refusal(MODEL_NAME=write(machine.root / "m", files)))


def test_a_run_on_the_hub_is_pointed_at_and_its_folder_fetched_alone(machine, hub):
    hub.publish(REPO, RUN | BARE)
    assert f"{REPO}/checkpoint-1500?" in machine.refusal().hint
    hub.requests.clear()
    for _ in range(2):
        assert read(machine.resolve(MODEL_NAME=f"{REPO}/checkpoint-1500").flags["model"]) == PLAIN
    assert hub.downloads == dict.fromkeys(under("checkpoint-1500", PLAIN), 1)
    assert "checkpoint-1000" in machine.refusal(MODEL_NAME=f"{REPO}/final").hint


def test_a_folder_of_a_repo_that_is_cached_whole_needs_no_network(machine, hub):
    snapshot = cache(machine.volume, "a" * 40, under("runs/final", PLAIN) | PLAIN)
    for name in (f"{REPO}/runs/final", f"{REPO}/", snapshot.parents[1], f"file://{snapshot}"):
        assert machine.resolve(MODEL_NAME=name).weight_files[0].is_relative_to(snapshot)
    assert hub.requests == []


def test_a_pods_path_is_followed_to_the_volume(machine):
    write(machine.base / "a pod's run/out", PLAIN)
    typed = "/workspace/a pod's run/out"
    assert machine.resolve(MODEL_NAME=typed).weight_files[0].is_relative_to(machine.base)
    assert machine.settings(MODEL_NAME=typed).flags["served_model_name"] == [typed]


@pytest.mark.parametrize(
    ("extra", "mode"), [({"consolidated.safetensors": tensors(SHAPES)}, "mistral"), ({}, None)]
)
def test_the_tokenizer_is_the_one_that_the_whole_repo_would_get(machine, hub, extra, mode):
    hub.publish(REPO, PLAIN | {"tekken.json": b"{}"} | extra)
    assert machine.resolve(LOAD_FORMAT="hf").flags.get("tokenizer_mode") == mode
    assert "consolidated.safetensors" not in hub.downloads


@pytest.mark.parametrize("place", ["folder", "hub", "bucket"])
def test_an_adapter_as_the_model_brings_its_base(machine, hub, request, place):
    hub.publish(REPO, PLAIN)
    files = ADAPTER | BARE  # Axolotl saves the base's config and the tokenizer beside it
    name = {"folder": write(machine.root / "a", files), "hub": "acme/a"}.get(place, "s3://models/a")
    hub.publish("acme/a", files)
    if place == "bucket":
        request.getfixturevalue("s3").upload("a", files)
    models = machine.resolve(MODEL_NAME=name)
    assert read(models.flags["model"])["model.safetensors"] == WHOLE["model.safetensors"]
    assert ADAPTER.items() <= read(models.own_adapter).items()
    assert "tokenizer.json" in read(models.flags["tokenizer"])


def test_a_base_that_is_gone_names_the_variable_for_another(machine):
    gone = {"adapter_config.json": as_json(**PEFT, base_model_name_or_path="/a/trainer's/disk")}
    folder, base = write(machine.root / "a", ADAPTER | gone), write(machine.root / "base", PLAIN)
    assert "LORA_BASE_MODEL" in machine.refusal(MODEL_NAME=folder).hint
    assert machine.resolve(MODEL_NAME=folder, LORA_BASE_MODEL=base).weight_files[0].parent == base


def with_square_layer(dtype="float32"):
    """Of a family that no table lists."""
    weights = {"model.layers.0.self_attn.o_proj.weight": numpy.zeros((4, 4), dtype)}
    return BARE | edited(model_type="granite") | {"model.safetensors": save(weights)}


@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"module": "model.layers.1.self_attn.o_proj"}, "has a layer 1"),
        ({"width": 3}, "is [3, 3], and this one's is [4, 4]"),
        ({"width": 3, "module": "layers.0.self_attn.o_proj"}, "is [3, 3]"),
        ({"r": 4}, "has rank 8"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"trainable_token_indices": [7]}, "tokens of its own"),
        ({"bias": "all"}, "biases"),
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"rank": 600}, "rank 600"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_before_the_engine_or_a_download(
    machine, hub, options, words, place
):
    hub.publish("acme/a", write_adapter(machine.root / "a", **{"width": 4, **options}))
    hub.publish(REPO, with_square_layer())
    name = machine.root / "a" if place == "folder" else "acme/a"
    error = machine.refusal(LORA_MODULES=f"a={name}")
    assert error.code == "adapter_unusable"
    assert words in error.message
    assert not list(machine.root.glob("**/snapshots/*/model.safetensors"))


def test_doctor_refuses_a_pissa_adapter_that_is_yet_to_be_fetched(machine, hub):
    hub.publish(REPO, with_square_layer())
    hub.publish("acme/a", write_adapter(machine.root / "a", width=4, init_lora_weights="pissa"))
    result = machine.command("doctor", LORA_MODULES="a=acme/a")
    assert result.returncode == 1
    assert "path_initial_model_for_weight_conversion" in result.stdout


def test_a_packed_weights_shape_says_nothing_against_an_adapter(machine):
    write_adapter(machine.root / "a", width=32)
    model = write(machine.root / "m", with_square_layer("int32"))
    assert machine.resolve(MODEL_NAME=model, LORA_MODULES=f"a={machine.root / 'a'}")


def test_a_tensor_that_is_not_loras_is_refused(machine):
    extra = tensors({f"{LORA}A.weight": [2, 6], f"{LORA}B.weight": [4, 2], f"{LORA}diag": [2]})
    folder = write(machine.root / "a", ADAPTER | {"adapter_model.safetensors": extra})
    model = write(machine.root / "m", PLAIN)
    assert "lora_diag" in machine.refusal(MODEL_NAME=model, LORA_MODULES=f"a={folder}").message


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_tower_is_adapted_only_if_it_was_trained(machine, is_trained):
    name = "base_model.model.model.visual.blocks.0.attn.proj.lora_"
    a, b = numpy.ones((2, 4), "float32"), numpy.full((4, 2), is_trained, "float32")
    weights = {"adapter_model.safetensors": save({f"{name}A.weight": a, f"{name}B.weight": b})}
    folder, model = write(machine.root / "a", ADAPTER | weights), write(machine.root / "m", PLAIN)
    flags = machine.resolve(MODEL_NAME=model, LORA_MODULES=f"a={folder}").flags
    assert flags.get("enable_tower_connector_lora", False) is is_trained


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"MAX_MODEL_LEN": "131072"}, "MAX_MODEL_LEN=8192 or less"),
        ({"TENSOR_PARALLEL_SIZE": "2"}, "one of 1, 3, 9"),
    ],
)
def test_doctor_approves_no_flag_that_the_model_rules_out(machine, hub, variables, words):
    hub.publish(REPO, PLAIN | edited(max_position_embeddings=8192, num_attention_heads=9))
    result = machine.command("doctor", **variables)
    assert result.returncode == 1
    assert words in result.stdout
    assert "Ready to start" not in result.stdout
    assert words in machine.refusal(**variables).hint


def test_a_context_that_rope_scaling_allows_passes(machine):
    scaled = edited(max_position_embeddings=8192, rope_scaling={"rope_type": "yarn", "factor": 4})
    assert machine.resolve(
        MODEL_NAME=write(machine.root / "m", PLAIN | scaled), MAX_MODEL_LEN=32768
    )


@pytest.mark.parametrize("typo", ["MAX_MODEL_LNE", "MAX_MODEL_LENGTH"])
def test_doctor_names_a_likely_typo(machine, monkeypatch, capsys, typo):
    monkeypatch.setenv(typo, "4096")
    main(["doctor", str(write(machine.root / "m", PLAIN))])
    assert f"{typo} is not a setting. Did you mean MAX_MODEL_LEN?" in capsys.readouterr().out


def test_fetch_does_not_fill_local_disk_for_a_volume_that_is_not_there(machine, hub):
    hub.publish(REPO, PLAIN)
    result = machine.command("fetch", BASE_PATH=machine.root / "unmounted")
    assert (result.returncode, hub.downloads) == (1, {})
    assert "does not exist" in result.stderr


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), st.text('",]}#/\\ a') | st.lists(st.text()), min_size=1))
def test_a_trailing_comma_changes_no_value(content):
    assert parse_loose_json(json.dumps(content)[:-1].encode() + b", # note\n}") == content


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_workers_with_different_settings_keep_their_own_repairs(machine, hub, place):
    files = PLAIN | edited(vocab_size=7)
    hub.publish(REPO, files)
    name = write(machine.root / "run", files) if place == "folder" else REPO
    repaired = machine.resolve(MODEL_NAME=name).flags["model"]
    as_it_is = machine.resolve(MODEL_NAME=name, HF_OVERRIDES='{"vocab_size": 8}').flags["model"]
    assert parse_loose_json(read(repaired)["config.json"])["vocab_size"] == 8
    assert machine.resolve(MODEL_NAME=name).flags["model"] == repaired
    assert read(as_it_is) == files
