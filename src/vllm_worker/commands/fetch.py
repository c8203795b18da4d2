"""`vllm-worker fetch`: downloads a model ahead of time, to a volume, an image or a folder."""

import argparse
import json
import logging
from pathlib import Path

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store import Access, Folder, HubRepo, parse_reference
from vllm_worker.store.export import export_model
from vllm_worker.store.listing import is_safe_name
from vllm_worker.system import environment
from vllm_worker.system.variable_text import misleading_variables, usable_variables

logger = logging.getLogger(__name__)

_AIBRIX_DIR = "/tmp/aibrix/models"
_MOST_THREADS = 256
# The keys of --download-extra-config, and the variables they override for s3:// and for tos://.
_EXTRA_CONFIG = {
    "ak": ("AWS_ACCESS_KEY_ID", "TOS_ACCESS_KEY"),
    "sk": ("AWS_SECRET_ACCESS_KEY", "TOS_SECRET_KEY"),
    "endpoint": ("AWS_ENDPOINT_URL", "TOS_ENDPOINT"),
    "region": ("AWS_REGION", "TOS_REGION"),
    "hf_endpoint": ("HF_ENDPOINT",),
    "hf_token": ("HF_TOKEN",),
    "hf_revision": ("HF_REVISION",),
    "num_threads": ("DOWNLOADER_NUM_THREADS",),
    "allow_file_suffix": ("DOWNLOADER_ALLOW_FILE_SUFFIX",),
    "force_download": ("DOWNLOADER_FORCE_DOWNLOAD",),
}
_TUNING = ("max_io_queue", "io_chunksize", "part_threshold", "part_chunksize")
_TUNING_VARIABLES = (
    "DOWNLOADER_PART_THRESHOLD",
    "DOWNLOADER_PART_CHUNKSIZE",
    "DOWNLOADER_S3_MAX_IO_QUEUE",
    "DOWNLOADER_S3_IO_CHUNKSIZE",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-worker fetch",
        description="Download and check what a worker with these variables would need.",
        epilog="example: BASE_PATH=/workspace vllm-worker fetch Qwen/Qwen3-8B",
    )
    add = parser.add_argument
    add("model", nargs="?", help="a Hub id, or an s3:// or tos:// URI (default: MODEL_NAME)")
    add("--bake", action="store_true", help="fill the image's own cache, when building an image")
    add = parser.add_argument_group("plain files in a folder, as AIBrix's downloader").add_argument
    add("--model-uri", help="what to fetch")
    add("--local-dir", help=f"the parent folder (default: DOWNLOADER_LOCAL_DIR, or {_AIBRIX_DIR})")
    add("--model-name", help="the folder's name (default: the Hub id, or the URI's last part)")
    add("--download-extra-config", metavar="JSON", help="credentials and options")
    add("--enable-progress-bar", action="store_true", help="progress is always logged")
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    to_folder = arguments.model_uri or arguments.local_dir
    if arguments.model and arguments.model_uri:
        parser.error("give the model once, with or without --model-uri")
    if to_folder and arguments.bake:
        parser.error("--bake goes with neither --model-uri nor --local-dir")
    if not to_folder and (arguments.model_name or arguments.download_extra_config):
        parser.error("--model-name and --download-extra-config need --model-uri or --local-dir")
    if to_folder:
        print(_fill_folder(arguments))
    else:
        _fill_cache(arguments.model, bake=arguments.bake)
    return 0


def _fill_cache(model: str | None, *, bake: bool) -> None:
    # Filling a plain folder needs neither the settings nor vLLM, so only this imports them.
    from vllm_worker.settings import Settings, load_settings
    from vllm_worker.startup.models.model_files import fetch_models, open_store, places_for
    from vllm_worker.vllm_facts.facts import facts_with_or_without_vllm

    facts = facts_with_or_without_vllm()
    settings = load_settings(
        {**environment.read(), **({"MODEL_NAME": model} if model else {})}, facts
    )
    places = places_for(settings, bake=bake).for_filling()
    # The image sets BASE_PATH to its default even with no volume, so only another value shows that
    # a volume is expected.
    names_a_volume = settings.base_path != Settings.model_fields["base_path"].default
    if names_a_volume and not bake and places.has_only_the_fallback():
        state = "cannot be written" if settings.base_path.is_dir() else "does not exist"
        raise WorkerError(
            Code.DISK_UNWRITABLE,
            f"BASE_PATH is {settings.base_path}, which {state}, so nothing was fetched.",
            "Mount the volume there, or unset BASE_PATH to fill local disk.",
            Blame.DEPLOYMENT,
        )
    store = open_store(settings, places)
    fetched = fetch_models(store, settings, facts)
    if "model" not in fetched:
        logger.warning("Not fetching %s: vLLM reads it from there itself.", settings.model)
    for prepared in fetched.values():
        if not bake:
            # Under Ray, the other nodes run no worker, so the engine's folder has to be built here.
            store.present(prepared)
        print(*(copy.folder for copy in prepared.inventory.files.copies), sep="\n")


def _invalid(message: str, hint: str) -> WorkerError:
    return WorkerError(Code.FETCH_OPTION_INVALID, message, hint, Blame.DEPLOYMENT)


def _extra_config(text: str) -> dict[str, str]:
    try:
        options: dict[str, object] = dict(json.loads(text).items())
    except (ValueError, AttributeError):
        # The text may hold credentials, so the error does not quote it.
        raise _invalid("--download-extra-config is no JSON object.", "Give one.") from None
    variables: dict[str, str] = {}
    for key, value in options.items():
        if key in (*_TUNING, "always_allow_file_suffix"):
            logger.warning("%s in --download-extra-config has no effect here.", key)
        elif key not in _EXTRA_CONFIG:
            hint = f"Use only {', '.join(_EXTRA_CONFIG)}."
            raise _invalid(f"--download-extra-config has the unknown key {key!r}.", hint)
        elif value is not None:
            setting = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            variables |= dict.fromkeys(_EXTRA_CONFIG[key], setting)
    return variables


def _threads(text: str | None) -> int:
    text = text or str(Access.threads)
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
        hint = f"Give a whole number from 1 to {_MOST_THREADS}."
        raise _invalid(f"DOWNLOADER_NUM_THREADS is {text!r}.", hint)
    return int(text)


def _fill_folder(arguments: argparse.Namespace) -> Path:
    given, extra = environment.read(), _extra_config(arguments.download_extra_config or "{}")
    variables = usable_variables(given | extra)
    # boto3 and the Hub's client read the environment themselves.
    environment.write({**dict.fromkeys(misleading_variables(given)), **extra})

    def variable(*names: str) -> str | None:
        return next((variables[name].strip() for name in names if name in variables), None)

    for unused in filter(variable, _TUNING_VARIABLES):
        logger.warning("%s has no effect here.", unused)
    uri = arguments.model_uri or arguments.model or variable("MODEL_NAME")
    if not uri:
        raise _invalid("No model is named.", "Give --model-uri, or set MODEL_NAME.")
    # A relative name always means a Hub repo, even if an earlier run left a folder of that name
    # here.
    address = uri if "://" in uri or uri.startswith(("/", ".", "~")) else f"hf://{uri}"
    remote = parse_reference(address, variable("HF_REVISION", "MODEL_REVISION"))
    if isinstance(remote, Folder):
        raise _invalid(f"{uri} is a folder already.", "Give a Hub id, or an s3:// or tos:// URI.")
    name = arguments.model_name or variable("DOWNLOADER_MODEL_NAME")
    name = name or (str(remote) if isinstance(remote, HubRepo) else remote.last_segment)
    name = name.rstrip("/")
    if not is_safe_name(name):
        raise _invalid(f"{name!r} is no folder name.", "Give --model-name a relative path.")
    folder = Path(arguments.local_dir or variable("DOWNLOADER_LOCAL_DIR") or _AIBRIX_DIR, name)
    listed = (variable("DOWNLOADER_ALLOW_FILE_SUFFIX") or "").split(",")
    export_model(
        remote,
        folder,
        Access(variable("HF_TOKEN"), variables, _threads(variable("DOWNLOADER_NUM_THREADS"))),
        load_format=(variable("LOAD_FORMAT") or "auto").lower(),
        suffixes=tuple(filter(None, (suffix.strip(" *") for suffix in listed))),
        force=environment.is_switched_on(variables, "DOWNLOADER_FORCE_DOWNLOAD"),
    )
    return folder
