"""The disk and the time that a worker needs for its first start, which downloads and compiles."""

import math

_SPARE_DISK_GB = 20  # for compile caches
_SLOW_LINK_BYTES_A_SECOND = 50e6
_COMPILE_SECONDS = 900
_LEAST_START_SECONDS = 1800


def disk_gb(files_bytes: int) -> int:
    """In steps of 5 GB. RunPod's SDK refuses to start with less than a tenth of the disk free."""
    return 5 * math.ceil((files_bytes / 1e9 + _SPARE_DISK_GB) / 0.9 / 5)


def timeout_variables(files_bytes: int) -> dict[str, str]:
    seconds = 300 * math.ceil((files_bytes / _SLOW_LINK_BYTES_A_SECOND + _COMPILE_SECONDS) / 300)
    if seconds <= _LEAST_START_SECONDS:
        return {"RUNPOD_INIT_TIMEOUT": str(_LEAST_START_SECONDS)}
    return dict.fromkeys(("RUNPOD_INIT_TIMEOUT", "VLLM_STARTUP_TIMEOUT"), str(seconds))
