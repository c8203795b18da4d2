"""What no engine on a CPU can run: experts and pipelines. vLLM's own classes read and pack."""

import math
from types import SimpleNamespace

import pytest

from testbed.peft_adapters import edit_tensors, peft_adapter
from testbed.real_models import write_adapter

pytestmark = pytest.mark.engine

HIDDEN, INNER, COUNT = 16, 12, 4
EXPERTS = "model.layers.0.mlp.experts"
FUSED = ["experts.gate_up_proj", "experts.down_proj"]


def bare(kind, **attributes):
    """One of vLLM's modules, without the kernels that its constructor asks for."""
    import torch

    made = object.__new__(kind)
    torch.nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def lora_config():
    import torch
    from vllm.config.lora import LoRAConfig

    return LoRAConfig(lora_dtype=torch.float32, max_cpu_loras=2)


def experts_module(fused):
    from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA

    config = SimpleNamespace(
        hidden_dim=HIDDEN,
        hidden_dim_unpadded=HIDDEN,
        intermediate_size=INNER,
        intermediate_size_per_partition=INNER,
        num_experts=COUNT,
        num_local_experts=COUNT,
        is_act_and_mul=True,
        moe_parallel_config=SimpleNamespace(ep_rank=0, use_ep=False),
    )
    module = bare(
        FusedMoE3DWithLoRA if fused else FusedMoEWithLoRA,
        moe_config=config,
        tp_size=1,
        device="cpu",
        enable_moe_shared_loras=False,
        _w13_slices=1 if fused else 2,
    )
    module.create_lora_weights(1, lora_config(), SimpleNamespace(architectures=["Moe"]))
    return module


def linear_module():
    from vllm.lora.layers import ReplicatedLinearWithLoRA
    from vllm.model_executor.layers.linear import ReplicatedLinear

    layer = bare(ReplicatedLinear, input_size=128, output_size=128)
    sizes = {"input_size": 128, "output_size": 128, "n_slices": 1, "tp_size": 1}
    module = bare(ReplicatedLinearWithLoRA, base_layer=layer, device="cpu", **sizes)
    module.create_lora_weights(1, lora_config())
    return module


def rank(modules, packed=(), is_3d=False):
    """A worker of vLLM's whose model has these modules."""
    import torch
    from vllm.lora.model_manager import AdapterLRUCache, LRUCacheLoRAModelManager
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    from vllm_worker.engine.hooks.worker_extension import WorkerExtension

    inner, model = object.__new__(LRUCacheLoRAModelManager), torch.nn.Module()
    model.config = SimpleNamespace(architectures=["Moe"])
    no = "supports_mm is_pooling_model _is_non_gated_moe _pooling_task moe_ep_load_spec"
    no += " _enable_mixed_moe_lora_format _enable_moe_shared_loras"
    vars(inner).update(
        dict.fromkeys(no.split()),
        model=model,
        modules=modules,
        packed_modules=dict(packed),
        packed_modules_mapping={},
        supported_lora_modules=[],
        lora_config=lora_config(),
        lora_index_to_id=[None],
        _is_3d_moe_model=is_3d,
        _registered_adapters=AdapterLRUCache(2, inner.deactivate_adapter),
        _active_adapters=AdapterLRUCache(1, inner._deactivate_adapter),
    )
    outer = object.__new__(LRUCacheWorkerLoRAManager)
    vars(outer).update(
        _lora_model_cls=None,
        _adapter_manager=inner,
        lora_config=lora_config(),
        max_position_embeddings=8,
        vocab_size=8,
    )
    worker = WorkerExtension()
    worker.model_runner, worker.add_lora = SimpleNamespace(lora_manager=outer), outer.add_adapter
    return worker


def add(folder, *ranks):
    from vllm.lora.request import LoRARequest

    from vllm_worker.engine.patches.adapter_guard import add_adapter

    def call_each(method, args=()):
        return [getattr(each, method)(*args) for each in ranks]

    add_adapter(SimpleNamespace(collective_rpc=call_each), LoRARequest("a", 1, str(folder)))


def applied_to_experts(folder, *, fused, name=EXPERTS):
    """What is added to the gate and up projections, and to the down ones, by vLLM's buffers."""
    import torch

    module = experts_module(fused)
    kinds = ("gate_proj", "down_proj", "up_proj")
    parts = [f"{name}.{number}.{kind}" for number in range(COUNT) for kind in kinds]
    add(folder, rank({name: module}, {} if fused else {name: parts}, is_3d=fused))
    ups = zip(module.w13_lora_b_stacked, module.w13_lora_a_stacked, strict=True)
    up = torch.cat([b[0] @ a[0] for b, a in ups], dim=1)
    return up, module.w2_lora_b_stacked[0][0] @ module.w2_lora_a_stacked[0][0]


def trained_experts(folder, count=COUNT, **options):
    """Saves PEFT's adapter, and returns what merging it adds to the two parameters."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": count}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=8, num_experts_per_tok=2, **sizes))
    experts = model.get_submodule(EXPERTS)
    before = experts.gate_up_proj.detach().clone(), experts.down_proj.detach().clone()
    peft_adapter(model, folder, **{"target_modules": []} | options).merge_and_unload()
    return experts.gate_up_proj.detach() - before[0], experts.down_proj.detach() - before[1]


def assert_same(found, expected):
    import torch

    assert any(each.any() for each in expected)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": FUSED},
        {"target_parameters": FUSED[:1], "alpha_pattern": {"gate_up_proj": 20}},
        {"target_parameters": FUSED[1:]},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ],
)
def test_experts_get_what_peft_would_merge_into_them(tmp_path, options, fused):
    expected = trained_experts(tmp_path, **options)
    assert_same(applied_to_experts(tmp_path, fused=fused), expected)


def test_experts_are_found_under_mixtrals_older_name(tmp_path):
    expected = trained_experts(tmp_path, target_parameters=FUSED)
    name = "model.layers.0.block_sparse_moe.experts"
    assert_same(applied_to_experts(tmp_path, fused=False, name=name), expected)


def test_experts_from_an_older_peft_are_transposed(tmp_path, monkeypatch):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as family

    # PEFT then takes a parameter's dimensions in the order that it used to for every family.
    make = family.Qwen3MoeExperts.__init__

    def make_transposed(experts, *args):
        make(experts, *args)
        experts.is_transposed = True

    monkeypatch.setattr(family.Qwen3MoeExperts, "__init__", make_transposed)
    expected = trained_experts(tmp_path, target_parameters=FUSED)
    assert_same(applied_to_experts(tmp_path, fused=False), expected)


def test_an_adapter_for_another_number_of_experts_is_refused(tmp_path):
    trained_experts(tmp_path, count=2 * COUNT, target_parameters=FUSED)
    with pytest.raises(ValueError, match="4 experts of 16 by 12"):
        applied_to_experts(tmp_path, fused=False)


def test_an_adapter_of_one_expert_changes_that_one_or_names_the_flag_it_needs(tmp_path):
    import torch

    a, b = torch.rand(8, INNER), torch.rand(HIDDEN, 8)
    name = f"base_model.model.{EXPERTS}.2.down_proj.lora_"
    write_adapter(tmp_path)
    edit_tensors(tmp_path, lambda _: {f"{name}A.weight": a, f"{name}B.weight": b})
    up, down = torch.zeros(COUNT, 2 * INNER, HIDDEN), torch.zeros(COUNT, HIDDEN, INNER)
    down[2] = 2 * b @ a
    assert_same(applied_to_experts(tmp_path, fused=False), (up, down))
    with pytest.raises(ValueError, match="ENABLE_MIXED_MOE_LORA_FORMAT"):
        applied_to_experts(tmp_path, fused=True)


def pipeline():
    return [rank({f"model.layers.{n}.self_attn.o_proj": linear_module()}) for n in (0, 1)]


def has_weights(stage):
    [module] = stage.model_runner.lora_manager._adapter_manager.modules.values()
    return bool(module.lora_b_stacked[0].any())


@pytest.mark.parametrize("prefix", ["model.", "", "model.language_model.", "_orig_mod.model."])
def test_a_tensor_needs_a_place_on_one_stage_of_a_pipeline(tmp_path, prefix):
    write_adapter(tmp_path, module=f"{prefix}layers.1.self_attn.o_proj")
    add(tmp_path, *(stages := pipeline()))
    assert list(map(has_weights, stages)) == [False, True]


def with_a_tower(factor):
    def edit(saved):
        tower = {name.replace("model.layers", "vision.layers"): t for name, t in saved.items()}
        return saved | {n: t * (factor if "lora_B" in n else 1) for n, t in tower.items()}

    return edit


def test_tensors_that_were_never_trained_need_no_place(tmp_path):
    write_adapter(tmp_path)
    add(edit_tensors(tmp_path, with_a_tower(0)), *(stages := pipeline()))
    assert list(map(has_weights, stages)) == [True, False]


def test_a_module_that_latent_attention_has_copied_is_no_place(tmp_path):
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention

    name, module = "model.layers.0.self_attn.kv_b_proj", linear_module()
    stage = rank({name: module})
    model = stage.model_runner.lora_manager._adapter_manager.model
    model.attention = bare(MLAAttention, kv_b_proj=module.base_layer)
    write_adapter(tmp_path, module=name)
    with pytest.raises(ValueError, match="kv_b_proj, and this model has no such module"):
        add(tmp_path, stage)


def test_the_second_runner_scores_each_token_with_its_own_jobs_adapter():
    """That of a GPU. It cuts the step's tokens into chunks, whichever jobs they belong to."""
    import torch
    from vllm.lora.layers import LoRAMapping

    from vllm_worker.engine.patches import adapter_rows

    usual, mappings = LoRAMapping((0, 0, 7, 7, 7, 9), (0, 7, 9)), []

    class Manager:
        set_adapter_mapping = staticmethod(mappings.append)

    class Model:
        lora_manager = Manager()

        def compute_logits(self, rows):
            return mappings[-1].prompt_mapping

    class Worker:
        def compute_prompt_logprobs(self, logits_fn, hidden_states):
            return [logits_fn(rows) for rows in hidden_states[:6].split(4)]

    adapter_rows.text_mappings[Model.lora_manager] = usual
    score = adapter_rows.scoring_by_token(Worker.compute_prompt_logprobs)
    found = score(Worker(), Model().compute_logits, torch.zeros(9, 3)[1:])
    assert (found, mappings[-1]) == ([(0, 0, 7, 7), (7, 9)], usual)


def twice(saved):
    return saved | {name.replace("model.layers", "layers"): t + 1 for name, t in saved.items()}


@pytest.mark.parametrize(
    ("options", "edit", "words"),
    [
        ({"module": "model.layers.2.self_attn.o_proj"}, dict, "layers.2.self_attn.o_proj, and"),
        ({"module": "model.layers.1.self_attn.o_proj", "width": 64}, dict, "has 64 inputs"),
        ({"r": 4}, dict, "config has rank 4"),
        ({"lora_alpha": 1e40}, dict, "too large for float32"),
        ({"init_lora_weights": "pissa"}, dict, "PiSSA"),
        ({}, with_a_tower(1), "vision.layers.0"),
        ({}, lambda saved: {n: t * math.inf for n, t in saved.items()}, "NaN"),
        ({}, lambda saved: {n: t for n, t in saved.items() if "lora_A" in n}, "only one of"),
        ({}, twice, "two pairs"),
    ],
)
def test_what_one_stage_refuses_no_stage_keeps(tmp_path, options, edit, words):
    write_adapter(tmp_path, **options)
    with pytest.raises(ValueError, match=words):
        add(edit_tensors(tmp_path, edit), *(stages := pipeline()))
    for stage in stages:
        manager = stage.model_runner.lora_manager
        assert (manager.list_adapters(), stage.pending_adapter) == (set(), None)
