"""Gives each row of a batch its own job's adapter, in the two places where vLLM does not.

One is the CPU's adapter operations. The other is the scoring of a prompt (prompt logprobs).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.protocols import FirstRunner, ModelAdapters

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.lora.layers import LoRAMapping

ComputeLogits = Callable[["Tensor"], "Tensor"]

_NO_ADAPTER = -1
# For each model, which adapter each token of the current step has.
text_mappings: "WeakKeyDictionary[ModelAdapters, LoRAMapping]" = WeakKeyDictionary()


def install() -> None:
    # vLLM's operations use -1, which means no adapter, as an index: that of the last adapter.
    operations: dict[str, Callable[..., object]] = {
        "bgmv_shrink": lambda _: _shrink,
        "bgmv_expand": lambda _: _expand,
        "bgmv_expand_slice": lambda _: _expand_slice,
    }
    replace("rows_without_adapter", operations, at_import=True)
    scoring = {
        "LoRAModelManager.set_adapter_mapping": _remembering_text_mapping,
        "GPUModelRunner._get_prompt_logprobs_dict": _scoring_by_token_in_first_runner,
        "PromptLogprobsWorker.compute_prompt_logprobs": scoring_by_token,
        "PromptLogprobsWorker.compute_prompt_token_id_logprobs": scoring_by_token,
        "CPUPromptLogprobsWorker.compute_prompt_logprobs": scoring_by_token,
        "CPUPromptLogprobsWorker.compute_prompt_token_id_logprobs": scoring_by_token,
    }
    replace("prompt_scores", scoring, at_import=True)


def _shrink(
    inputs: "Tensor", weights: "Tensor", output: "Tensor", slots: "Tensor", scaling: float = 1.0
) -> None:
    output[:, : weights.shape[-2]] = 0
    _add_products(inputs * scaling, weights, output, slots)


def _expand(
    inputs: "Tensor", weights: "Tensor", output: "Tensor", slots: "Tensor", add_inputs: bool = True
) -> None:
    _expand_slice(inputs, weights, output, slots, 0, weights.shape[-2], add_inputs)


def _expand_slice(
    inputs: "Tensor",
    weights: "Tensor",
    output: "Tensor",
    slots: "Tensor",
    offset: int,
    size: int,
    add_inputs: bool = True,
) -> None:
    columns = output[:, offset : offset + size]
    if not add_inputs:
        columns.zero_()
    _add_products(inputs, weights, columns, slots)


def _add_products(inputs: "Tensor", weights: "Tensor", output: "Tensor", slots: "Tensor") -> None:
    width = min(weights.shape[-2], output.shape[1])  # either may be padded
    for slot in set(slots.tolist()) - {_NO_ADAPTER}:
        rows = (slots == slot).expand(len(inputs))
        matrix = weights[slot].flatten(0, -2)[:width].to(output.dtype)
        output[rows, :width] += inputs[rows].to(output.dtype) @ matrix.T


def _remembering_text_mapping(set_mapping: Callable[..., object]) -> Callable[..., object]:
    """vLLM keeps only the last mapping, which may be that of a vision tower."""
    from vllm.lora.layers import LoRAMappingType

    @functools.wraps(set_mapping)
    def set_and_remember(manager: ModelAdapters, mapping: "LoRAMapping") -> None:
        set_mapping(manager, mapping)
        if mapping.type is LoRAMappingType.LANGUAGE:
            text_mappings[manager] = mapping

    return set_and_remember


def _by_token(compute_logits: ComputeLogits, states: "Tensor") -> ComputeLogits:
    """`compute_logits` for slices of `states`, which has a row for each token of the step.

    vLLM sets the adapters of the output layer up for one row a request. Given a prompt's rows, a
    GPU then applies the adapters of other requests, and an engine on a CPU dies.
    """
    model = getattr(compute_logits, "__self__", None)
    manager: ModelAdapters | None = getattr(model, "lora_manager", None)
    if manager is None or manager not in text_mappings:
        return compute_logits

    def logits_of_tokens(rows: "Tensor") -> "Tensor":
        usual = text_mappings[manager]
        first = (rows.storage_offset() - states.storage_offset()) // states.stride(0)
        adapters = usual.index_mapping[first : first + len(rows)]
        manager.set_adapter_mapping(dataclasses.replace(usual, prompt_mapping=adapters))
        try:
            return compute_logits(rows)
        finally:
            manager.set_adapter_mapping(usual)

    return logits_of_tokens


def _scoring_by_token_in_first_runner(score: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(score)
    def score_by_token(
        runner: FirstRunner, hidden_states: "Tensor", *args: object, **kwargs: object
    ) -> object:
        if not (runner.lora_config and runner.num_prompt_logprobs):
            return score(runner, hidden_states, *args, **kwargs)
        makers = {"LlamaForCausalLM.compute_logits": lambda usual: _by_token(usual, hidden_states)}
        live = {"LlamaForCausalLM": runner.get_model()}  # every model's class has this method
        with replace("logits_by_token", makers, on=live):
            return score(runner, hidden_states, *args, **kwargs)

    return score_by_token


def scoring_by_token(score: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(score)
    def score_by_token(
        worker: object,
        logits_fn: ComputeLogits,
        hidden_states: "Tensor",
        *args: object,
        **kwargs: object,
    ) -> object:
        return score(worker, _by_token(logits_fn, hidden_states), hidden_states, *args, **kwargs)

    return score_by_token
