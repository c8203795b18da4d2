"""Turns the faults in an inventory into an error and warnings for the model's owner."""

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.store.download.selection import only_gguf
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.needs import describe_faults, faults_error
from vllm_worker.store.reference import gguf_refusal
from vllm_worker.store.verify.fileset import Copy
from vllm_worker.store.verify.training_folders import nested_model


def warnings_of(inventory: Inventory) -> list[str]:
    warnings = list(inventory.findings.warnings)
    warnings += [
        f"{fault}. {fault.fallback}" for fault in inventory.findings.faults if fault.fallback
    ]
    if inventory.obstacle and inventory.files.copies:
        warnings.append(
            f"Using the files on disk; the source was no help ({inventory.obstacle.code})."
        )
    return warnings


def inventory_error(inventory: Inventory) -> WorkerError | None:
    """Returns the reason why the engine cannot start on these files, or None if it can."""
    faults, obstacle = inventory.findings.blocking, inventory.obstacle
    if not faults:
        return None
    if inventory.needs.weights and inventory.folder and only_gguf(inventory.files.names):
        return gguf_refusal(inventory.reference)
    if obstacle and inventory.ambiguous:
        commits = " and ".join(inventory.ambiguous)
        message = f"The caches hold {inventory.remote} at {commits}, with no"
        message += f" ref to say which is meant. {obstacle.code}: the source cannot be asked."
        hint = "Set the revision (MODEL_REVISION) to one of these commits."
        return WorkerError(Code.REVISION_AMBIGUOUS, message, hint, obstacle.blame)
    if obstacle and not inventory.files.copies:
        return obstacle
    if obstacle and not inventory.findings.refused:
        return _cannot_complete(inventory, obstacle)
    if inventory.folder:
        return faults_error(
            _folder_subject(inventory, inventory.folder),
            faults,
            _folder_hint(inventory, inventory.folder),
            Blame.DEPLOYMENT,
        )
    hint = "The source itself is at fault: use another revision or repo, or upload the file."
    subject = f"{inventory.reference} at {inventory.commit} cannot be used"
    if inventory.listing and not inventory.findings.weights:
        nested = nested_model(inventory.listing.files)
        if nested:
            hint = _guess(inventory.reference, nested)
    if not inventory.listing:
        hint = "Missing files are fetched once the other faults are mended."
    return faults_error(subject, faults, hint, Blame.DEPLOYMENT)


def _cannot_complete(inventory: Inventory, obstacle: WorkerError) -> WorkerError:
    places = " and ".join(str(copy.folder) for copy in inventory.files.copies)
    offline = obstacle.code == Code.MODEL_NOT_CACHED
    message = f"The copy of {inventory.reference} in {places} is incomplete:\n"
    message += f"{describe_faults(inventory.findings.blocking)}\nIt cannot be completed: "
    message += "offline mode is on." if offline else obstacle.message
    if obstacle.blame is Blame.DEPLOYMENT and not offline:
        return obstacle.copy(message=message)
    # Another host's cache may be complete, so a retry there can help. A folder is the same on every
    # host.
    blame = obstacle.blame if inventory.folder else Blame.HOST
    return WorkerError(Code.MODEL_INCOMPLETE, message, obstacle.hint, blame)


def _folder_subject(inventory: Inventory, own: Copy) -> str:
    names, subject = own.names, f"{inventory.reference} cannot be used"
    lacks_code = any(fault.name.endswith(".py") for fault in inventory.findings.blocking)
    if lacks_code and all(name.endswith((".json", ".safetensors")) for name in names):
        subject += ". It holds only .json and .safetensors files, so a download filter"
        subject += " probably dropped the rest"
    return subject


def _guess(parent: object, nested: str) -> str:
    """Suggests a subfolder.

    Callers may see a name such as checkpoint-500. Any other name may identify another customer, so
    only the owner sees it.
    """
    guess = f"Did you mean {parent}/{nested}?"
    return guess if nested.removeprefix("checkpoint-").isdecimal() else owner_only(guess)


def _folder_hint(inventory: Inventory, own: Copy) -> str:
    names, folder = own.names, own.folder
    nested = nested_model(names)
    if nested and not inventory.findings.weights:
        return _guess(folder, nested)
    if any("Git LFS" in fault.problem for fault in inventory.findings.blocking):
        return "Run `git lfs pull` in the folder, or set MODEL_ORIGIN to where it came from."
    if inventory.remote:
        return f"{inventory.remote} cannot supply that either: correct MODEL_ORIGIN, or copy it in."
    if inventory.needs.role != "model":
        return "Copy the files in."
    return "Set MODEL_ORIGIN to the repo or bucket it came from, or copy the files in."
