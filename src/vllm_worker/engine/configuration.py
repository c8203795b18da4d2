"""Turns the parsed flags into vLLM's config, with the worker's hooks in it."""

import copy
from argparse import Namespace

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from vllm_worker.engine.arguments import cli_args
from vllm_worker.engine.hooks.scheduler import name_of_scheduler
from vllm_worker.engine.hooks.worker_extension import name_of_extension
from vllm_worker.engine.patches.inspection import (
    inspecting_models_cheaply,
    sizing_fusion_without_cuda,
)
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rope_settings import keeping_the_models_rope


def configure(args: Namespace, *, headless: bool = False) -> VllmConfig:
    """Neither hook is part of the key of vLLM's compile cache."""
    with keeping_the_models_rope(args), inspecting_models_cheaply(), sizing_fusion_without_cuda():
        engine_args = AsyncEngineArgs.from_cli_args(args)
        cli_args.propagate_flash_late_interaction(args, engine_args)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER, headless)
    config.parallel_config.worker_extension_cls = name_of_extension(args.worker_extension_cls)
    config.scheduler_config.scheduler_cls = name_of_scheduler(config.scheduler_config.scheduler_cls)
    if current_platform.is_cpu():
        _encode_few_media_a_step(config)
    return config


def add_hooks_for_follower(args: Namespace) -> None:
    """On a node that follows the head, vLLM makes the config itself, from these flags."""
    if args.data_parallel_size > 1:  # only then can such a node have a scheduler of its own
        config = configure(copy.deepcopy(args), headless=True)
        args.scheduler_cls = config.scheduler_config.scheduler_cls
    args.worker_extension_cls = name_of_extension(args.worker_extension_cls)


def _encode_few_media_a_step(config: VllmConfig) -> None:
    """vLLM would encode dozens of pictures in a step, and reserves memory for that only on a GPU.

    It raises a budget that is too small to what the largest single item needs.
    """
    # A model with cross-attention sizes its cache by the same number.
    if config.model_config.is_encoder_decoder:
        return
    if replace("media_a_step", on={"SchedulerConfig": config.scheduler_config}):
        config.scheduler_config.max_num_encoder_input_tokens = 1
