"""What is wrong with a plan, in words for the model's owner."""

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.addresses import owner_only
from vllm_worker.store.download.selection import only_gguf
from vllm_worker.store.inventory import Plan
from vllm_worker.store.needs import describe_faults, faults_error
from vllm_worker.store.reference import gguf_refusal
from vllm_worker.store.verify.fileset import Copy
from vllm_worker.store.verify.training_folders import nested_model


def warnings_of(plan: Plan) -> list[str]:
    warnings = list(plan.findings.warnings)
    warnings += [f"{fault}. {fault.fallback}" for fault in plan.findings.faults if fault.fallback]
    if plan.obstacle and plan.files.copies:
        warnings.append(f"Using the files on disk; the source was no help ({plan.obstacle.code}).")
    return warnings


def plan_error(plan: Plan) -> WorkerError | None:
    """Why the engine cannot be started on the files as they are now."""
    faults, obstacle = plan.findings.blocking, plan.obstacle
    if not faults:
        return None
    if plan.needs.weights and plan.folder and only_gguf(plan.files.names):
        return gguf_refusal(plan.reference)
    if obstacle and plan.ambiguous:
        message = f"The caches hold {plan.remote} at {' and '.join(plan.ambiguous)}, with no"
        message += f" ref to say which is meant. {obstacle.code}: the source cannot be asked."
        hint = "Set the revision (MODEL_REVISION) to one of these commits."
        return WorkerError(Code.REVISION_AMBIGUOUS, message, hint, obstacle.blame)
    if obstacle and not plan.files.copies:
        return obstacle
    if obstacle and not plan.findings.refused:
        return _cannot_complete(plan, obstacle)
    if plan.folder:
        return faults_error(
            _folder_subject(plan, plan.folder),
            faults,
            _folder_hint(plan, plan.folder),
            Blame.DEPLOYMENT,
        )
    hint = "The source itself is at fault: use another revision or repo, or upload the file."
    subject = f"{plan.reference} at {plan.commit} cannot be used"
    if plan.listing and not plan.findings.weights and (nested := nested_model(plan.listing.files)):
        hint = _guess(plan.reference, nested)
    if not plan.listing:
        hint = "Missing files are fetched once the other faults are mended."
    return faults_error(subject, faults, hint, Blame.DEPLOYMENT)


def _cannot_complete(plan: Plan, obstacle: WorkerError) -> WorkerError:
    places = " and ".join(str(copy.folder) for copy in plan.files.copies)
    offline = obstacle.code == Code.MODEL_NOT_CACHED
    message = f"The copy of {plan.reference} in {places} is incomplete:\n"
    message += f"{describe_faults(plan.findings.blocking)}\nIt cannot be completed: "
    message += "offline mode is on." if offline else obstacle.message
    if obstacle.blame is Blame.DEPLOYMENT and not offline:
        return obstacle.copy(message=message)
    # Another host's cache may be whole. A folder is the same everywhere.
    blame = obstacle.blame if plan.folder else Blame.HOST
    return WorkerError(Code.MODEL_INCOMPLETE, message, obstacle.hint, blame)


def _folder_subject(plan: Plan, own: Copy) -> str:
    names, subject = own.names, f"{plan.reference} cannot be used"
    lacks_code = any(fault.name.endswith(".py") for fault in plan.findings.blocking)
    if lacks_code and all(name.endswith((".json", ".safetensors")) for name in names):
        subject += ". It holds only .json and .safetensors files, so a download filter"
        subject += " probably dropped the rest"
    return subject


def _guess(parent: object, nested: str) -> str:
    """A folder that the owner named, and not a trainer, may be another customer's."""
    guess = f"Did you mean {parent}/{nested}?"
    return guess if nested.removeprefix("checkpoint-").isdecimal() else owner_only(guess)


def _folder_hint(plan: Plan, own: Copy) -> str:
    names, folder = own.names, own.folder
    if (nested := nested_model(names)) and not plan.findings.weights:
        return _guess(folder, nested)
    if any("Git LFS" in fault.problem for fault in plan.findings.blocking):
        return "Run `git lfs pull` in the folder, or set MODEL_ORIGIN to where it came from."
    if plan.remote:
        return f"{plan.remote} cannot supply that either: correct MODEL_ORIGIN, or copy it in."
    if plan.needs.role != "model":
        return "Copy the files in."
    return "Set MODEL_ORIGIN to the repo or bucket it came from, or copy the files in."
