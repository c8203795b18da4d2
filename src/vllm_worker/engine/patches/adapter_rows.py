"""Gives each row of a batch its own job's adapter, in the two places where vLLM does not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module

_NO_ADAPTER = -1


@functools.cache
def install() -> None:
    patch_module("vllm.lora.ops.torch_ops.lora_ops", _skip_rows_without_adapter)
    patch_module("vllm.lora.model_manager", _remember_text_mapping)
    patch_module("vllm.v1.worker.gpu_model_runner", _score_prompts_in_first_runner)
    patch_module("vllm.v1.worker.gpu.sample.prompt_logprob", _score_prompts_in_second_runner)


def _skip_rows_without_adapter(ops: Any) -> None:
    """The CPU's operations use -1, which means no adapter, as an index: that of the last one."""

    def shrink(inputs: Any, weights: Any, output: Any, slots: Any, scaling: float = 1.0) -> None:
        output[:, : weights.shape[-2]] = 0
        _add_products(inputs * scaling, weights, output, slots)

    def expand(inputs: Any, weights: Any, output: Any, slots: Any, add_inputs: bool = True) -> None:
        expand_slice(inputs, weights, output, slots, 0, weights.shape[-2], add_inputs)

    def expand_slice(
        inputs: Any,
        weights: Any,
        output: Any,
        slots: Any,
        offset: int,
        size: int,
        add_inputs: bool = True,
    ) -> None:
        columns = output[:, offset : offset + size]
        if not add_inputs:
            columns.zero_()
        _add_products(inputs, weights, columns, slots)

    ops.bgmv_shrink, ops.bgmv_expand, ops.bgmv_expand_slice = shrink, expand, expand_slice


def _add_products(inputs: Any, weights: Any, output: Any, slots: Any) -> None:
    width = min(weights.shape[-2], output.shape[1])  # either may be padded
    for slot in set(slots.tolist()) - {_NO_ADAPTER}:
        rows = (slots == slot).expand(len(inputs))
        matrix = weights[slot].flatten(0, -2)[:width].to(output.dtype)
        output[rows, :width] += inputs[rows].to(output.dtype) @ matrix.T


def _remember_text_mapping(module: Any) -> None:
    """vLLM keeps only the last mapping, which may be that of a vision tower."""
    set_mapping = module.LoRAModelManager.set_adapter_mapping

    @functools.wraps(set_mapping)
    def set_and_remember(manager: Any, mapping: Any) -> None:
        set_mapping(manager, mapping)
        if mapping.type is module.LoRAMappingType.LANGUAGE:
            manager.text_mapping = mapping

    module.LoRAModelManager.set_adapter_mapping = set_and_remember


def _by_token(compute_logits: Any, states: Any) -> Any:
    """`compute_logits` for slices of `states`, which has a row for each token of the step.

    The head's adapters are set up for one row a request. With a prompt's rows, a GPU applies
    those of other requests, and a CPU's engine dies.
    """
    manager = getattr(getattr(compute_logits, "__self__", None), "lora_manager", None)
    if not hasattr(manager, "text_mapping"):
        return compute_logits
    return functools.partial(_logits_of_tokens, compute_logits, manager, states)


def _logits_of_tokens(compute_logits: Any, manager: Any, states: Any, rows: Any) -> Any:
    usual = manager.text_mapping
    first = (rows.storage_offset() - states.storage_offset()) // states.stride(0)
    adapters = usual.index_mapping[first : first + len(rows)]
    manager.set_adapter_mapping(dataclasses.replace(usual, prompt_mapping=adapters))
    try:
        return compute_logits(rows)
    finally:
        manager.set_adapter_mapping(usual)


def _score_prompts_in_first_runner(module: Any) -> None:
    score = module.GPUModelRunner._get_prompt_logprobs_dict

    @functools.wraps(score)
    def score_by_token(runner: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        if not (runner.lora_config and runner.num_prompt_logprobs):
            return score(runner, hidden_states, *args, **kwargs)
        model = runner.get_model()
        usual = model.compute_logits
        model.compute_logits = _by_token(usual, hidden_states)
        try:
            return score(runner, hidden_states, *args, **kwargs)
        finally:
            model.compute_logits = usual

    module.GPUModelRunner._get_prompt_logprobs_dict = score_by_token


def _score_prompts_in_second_runner(module: Any) -> None:
    def by_token(score: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(score)
        def score_by_token(
            worker: Any, logits_fn: Any, hidden_states: Any, *args: Any, **kwargs: Any
        ) -> Any:
            logits_fn = _by_token(logits_fn, hidden_states)
            return score(worker, logits_fn, hidden_states, *args, **kwargs)

        return score_by_token

    worker = module.PromptLogprobsWorker
    worker.compute_prompt_logprobs = by_token(worker.compute_prompt_logprobs)
    worker.compute_prompt_token_id_logprobs = by_token(worker.compute_prompt_token_id_logprobs)
