"""Checks that a set of files has everything the engine will read, and reports all faults."""

import re
from collections.abc import Mapping
from dataclasses import replace

from vllm_worker.codes import Code
from vllm_worker.store.listing import is_safe_name
from vllm_worker.store.needs import Fault, Findings, Needs
from vllm_worker.store.verify import adapter, remote_code
from vllm_worker.store.verify.fileset import MISSING, FileSet
from vllm_worker.store.verify.repairs import repair_architecture, repair_texts
from vllm_worker.store.verify.tensors import check_tensors
from vllm_worker.store.verify.weights import check_weights, is_weight

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_QUANTIZATION_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_MODEL_SETTINGS = (
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    *_QUANTIZATION_CONFIGS,
)
_MISTRAL_VOCABULARY = re.compile(r"tekken[\w.-]*\.json|tokenizer\.model\.v\w+")
_VOCABULARY = re.compile(r"[^/]*(\.model|\.tiktoken|\.spm)|vocab\.txt|tokenizer[\w.]*\.tok\.json")
_WITHOUT_VOCABULARY = ("ByT5", "Canine", "Perceiver", "Dia")
_QUANTIZATION_FAMILIES = {"awq", "gptq", "fp8", "bitsandbytes", "compressed", "mxfp4"}
_CHAT_MODEL_NAME = re.compile(r"instruct|chat|-it\b", re.IGNORECASE)
_DO_WITHOUT = "Starting without it."


def check_files(files: FileSet, needs: Needs, name: str = "") -> Findings:
    """Reads only small files and headers. `name` is the model's, and hints at a chat model."""
    findings = Findings()
    if needs.role == "code":
        why = "another repo's config names it under auto_map"
        findings.faults = remote_code.module_faults(files, needs.modules, why, findings.used)
        return findings
    if needs.role == "model" and needs.config and adapter.is_adapter(files):
        problem = "shows that this is a LoRA adapter, and names no base model"
        hint = "Set LORA_BASE_MODEL to the model that it was trained on."
        findings.faults.append(Fault(adapter.CONFIG, problem, Code.MODEL_IS_ADAPTER, hint))
        return findings
    if needs.weights:
        check_weights(files, needs, findings)
    if needs.role == "adapter":
        _require(files, findings, adapter.CONFIG)
        findings.config = files.mapping(adapter.CONFIG)
        findings.faults += adapter.adapter_faults(files)
        repair_texts(files, findings)
        return findings
    if findings.refused and not findings.weights:
        return findings  # further faults would only hide the cause
    # If transformers saw an adapter's config beside a model, it would try to load the adapter's
    # base.
    findings.hidden |= {adapter.CONFIG} & files.names
    findings.config = files.mapping("config.json")
    if needs.config:
        repair_architecture(findings)
        _check_config(files, needs, findings)
    check_tensors(files, needs, findings)
    # A speculator's config names the model whose tokenizer is used.
    if needs.tokenizer and "speculators_config" not in findings.config:
        _check_tokenizer(files, findings, name)
    if needs.processor:
        _check_processor(files, needs, findings)
    remote_code.check_remote_code(files, needs, findings)
    repair_texts(files, findings)
    findings.faults = list(dict.fromkeys(findings.faults))
    return findings


def is_multimodal(config: Mapping[str, object]) -> bool:
    return any(config.get(key) for key in ("vision_config", "audio_config", "num_mel_bins"))


def _require(files: FileSet, findings: Findings, name: str, why: str = "") -> None:
    findings.used.add(name)
    problem = files.problem(name)
    if problem:
        findings.faults.append(Fault(name, f"{problem} ({why})" if why else problem))


def _expect(files: FileSet, findings: Findings, *names: str, usual: bool = False) -> None:
    """Checks optional files.

    One that exists must be undamaged, and one that the source has is fetched.

    With `usual`, the file is also fetched if it is not known whether the source has it.
    """
    for name in names:
        at_source = files.source_has(name)
        if name in files.names:
            _require(files, findings, name)
        elif at_source or (at_source is None and usual):
            findings.faults.append(Fault(name, MISSING, fallback=_DO_WITHOUT))


def _tolerate(findings: Findings, *names: str) -> None:
    """Marks the faults of these files as not fatal, because the engine can start without them."""
    findings.faults = [
        replace(fault, fallback=_DO_WITHOUT) if fault.name in names else fault
        for fault in findings.faults
    ]


def _check_config(files: FileSet, needs: Needs, findings: Findings) -> None:
    mistral = findings.weight_format == "mistral" or "config.json" not in files.names
    if mistral and ("params.json" in files.names or files.source_has("params.json")):
        _require(files, findings, "params.json")
        findings.used.update({"config.json"} & files.names)
    else:
        _require(files, findings, "config.json")
        if findings.weight_format == "mistral":
            _expect(files, findings, "params.json", usual=True)
    _expect(files, findings, *_MODEL_SETTINGS)
    _tolerate(findings, "generation_config.json")
    _check_sentence_modules(files, needs, findings)
    if findings.config and needs.role == "model" and findings.weight_format != "mistral":
        config = {**findings.config, **needs.hf_overrides}
        _check_architecture(config, needs, findings)
        _check_quantization(files, config, needs, findings)


def _check_sentence_modules(files: FileSet, needs: Needs, findings: Findings) -> None:
    modules = files.json("modules.json")
    for module in modules if isinstance(modules, list) else ():
        folder = str(module.get("path", "")) if isinstance(module, dict) else ""
        if not is_safe_name(folder):
            continue
        kind = str(module.get("type")).rpartition(".")[2]
        # Normalize has a path too, but no files.
        if kind in ("Pooling", "Dense"):
            _require(files, findings, f"{folder}/config.json", "named in modules.json")
        if kind == "Dense" and needs.weights:
            options = [f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"]
            held = next((name for name in options if name in files.names), options[0])
            _require(files, findings, held, "named in modules.json")


def _check_architecture(config: Mapping[str, object], needs: Needs, findings: Findings) -> None:
    names, model_type = remote_code.architectures(config), config.get("model_type")
    if not needs.architectures or needs.architectures.intersection(names):
        return
    if not names or not model_type:
        findings.warnings.append("config.json has a layout unknown to us; vLLM will judge it.")
    elif str(model_type) not in needs.model_types and not (
        remote_code.auto_map(config) or "speculators_config" in config
    ):
        problem = f"describes a {names[0]} ({model_type}), unknown to this vLLM and transformers"
        hint = "Use an image with a newer vLLM, or another model."
        findings.faults.append(Fault("config.json", problem, Code.UNSUPPORTED_ARCHITECTURE, hint))


def _family(method: object) -> set[str]:
    return _QUANTIZATION_FAMILIES.intersection(re.split(r"[-_]", str(method).lower()))


def _check_quantization(
    files: FileSet, config: Mapping[str, object], needs: Needs, findings: Findings
) -> None:
    asked, text_config = _family(needs.quantization), config.get("text_config")
    stored = config.get("quantization_config") or config.get("compression_config")
    if not stored and isinstance(text_config, dict):
        stored = text_config.get("quantization_config")
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    beside = any(n in files.names or files.source_has(n) for n in _QUANTIZATION_CONFIGS)
    if asked and _family(method) and asked.isdisjoint(_family(method)):
        problem = f"says the weights are quantised with {method}"
    elif asked & {"awq", "gptq"} and not stored and not beside:
        # FP8 and bitsandbytes can be applied while loading. These two cannot.
        problem = "says the weights are not quantised"
    else:
        return
    problem += f", but QUANTIZATION is {needs.quantization}"
    hint = "Unset QUANTIZATION: the method is read from the model's config."
    findings.faults.append(Fault("config.json", problem, Code.QUANTIZATION_MISMATCH, hint))


def _vocabularies(names: set[str]) -> list[list[str]]:
    """Returns the sets of files that each make up a tokenizer, with the preferred set first."""
    options = [["tokenizer.json"]] if "tokenizer.json" in names else []
    options += [[name] for name in sorted(names) if _MISTRAL_VOCABULARY.fullmatch(name)]
    options += [[name] for name in sorted(names) if _VOCABULARY.fullmatch(name)]
    return options + ([["vocab.json", "merges.txt"]] if "vocab.json" in names else [])


def _check_tokenizer(files: FileSet, findings: Findings, model_name: str) -> None:
    settings = files.mapping("tokenizer_config.json")
    options, listed = _vocabularies(set(files.names)), _vocabularies(set(files.sizes or ()))
    own_code = bool(remote_code.auto_map(settings))
    mistral = [o for o in options + listed if _MISTRAL_VOCABULARY.fullmatch(o[0])]
    has_template = bool(settings.get("chat_template") or files.names.intersection(_TEMPLATES))
    # vLLM uses Mistral's tokenizer if the repo has weights in Mistral's format, even if those were
    # not fetched.
    as_whole_repo = any(name.startswith("consolidated") for name in files.sizes or files.names)
    if mistral and (
        findings.weight_format == "mistral"
        or options[:1] == mistral[:1]
        or as_whole_repo
        or (files.sizes is None and not has_template)
    ):
        findings.needs_mistral_tokenizer = findings.weight_format != "mistral"
        _require(files, findings, mistral[0][0])
        findings.has_chat_template = True
        return
    if options or listed:
        for name in (options or listed)[0]:
            _require(files, findings, name)
        _expect(files, findings, "tokenizer.json")
        if own_code:
            _expect(files, findings, *(option[0] for option in options + listed))
    elif str(settings.get("tokenizer_class")).startswith(_WITHOUT_VOCABULARY):
        pass
    elif settings and not files.expects_more and any(map(_might_be_vocabulary, files.names)):
        findings.warnings.append("The tokenizer has a layout unknown to us; vLLM will judge it.")
    else:
        problem = "is missing, and there is no other vocabulary (tokenizer.model, vocab.json, ...)"
        hint = "Set TOKENIZER_NAME to a repo that has one." if files.sizes else ""
        findings.faults.append(Fault("tokenizer.json", problem, hint=hint))
    _expect(files, findings, _TOKENIZER_SETTINGS[0], usual=True)
    _expect(files, findings, *_TOKENIZER_SETTINGS[1:], *_TEMPLATES)
    if "added_tokens_decoder" in settings:  # transformers then ignores the other two files
        _tolerate(findings, *_TOKENIZER_SETTINGS[1:])
    if files.path(_TEMPLATES[0]):
        _tolerate(findings, _TEMPLATES[1])
    findings.has_chat_template = bool(
        own_code
        or settings.get("chat_template")
        or files.names.intersection(_TEMPLATES)
        or files.mapping("processor_config.json").get("chat_template")
    )
    if settings and not findings.has_chat_template and _CHAT_MODEL_NAME.search(model_name):
        _expect(files, findings, _TEMPLATES[0], usual=True)


def _might_be_vocabulary(name: str) -> bool:
    if name in (*_TOKENIZER_SETTINGS, "merges.txt") or name.endswith(".py") or is_weight(name):
        return False
    return bool(re.search(r"vocab|token|bpe|piece|dict", name, re.IGNORECASE))


def _check_processor(files: FileSet, needs: Needs, findings: Findings) -> None:
    config, names = findings.config, remote_code.PROCESSOR_CONFIGS
    if not is_multimodal(config) or findings.weight_format == "mistral":
        return
    if files.names.intersection(names[:2]) or files.sizes is not None:
        _expect(files, findings, *names)
        listed = [name for name in names[:2] if files.source_has(name)]
        if listed and not files.names.intersection(listed):
            findings.faults = [fault for fault in findings.faults if fault.name != listed[0]]
            _require(files, findings, listed[0], "the model takes images or audio")
    elif str(config.get("model_type")) in needs.model_types and not remote_code.auto_map(config):
        _require(files, findings, names[0], "the model takes images or audio")
    else:
        # vLLM brings its own processor for several models that ship their own code.
        _expect(files, findings, names[0], usual=True)
