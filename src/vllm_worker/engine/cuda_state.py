"""Whether this process has opened CUDA, after which a fork of it cannot use the GPU."""

import ctypes
import os

_SUCCESS = 0


def is_cuda_open() -> bool:
    """Asks the driver, since torch knows only of its own calls, not of Triton's or CuPy's."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until something has initialised the driver, this fails, and initialises nothing.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _SUCCESS)
