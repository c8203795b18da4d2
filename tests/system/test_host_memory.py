import gc

import psutil

from vllm_worker.system.host_memory import Housekeeper


def test_memory_that_a_cycle_holds_goes_back_to_the_host():
    housekeeper, process = Housekeeper(), psutil.Process()
    gc.disable()
    try:
        cycle = [b"x" * 10_000 + bytes([number % 256]) for number in range(10_000)]
        cycle.append(cycle)
        held = process.memory_info().rss
        del cycle
        housekeeper.tidy()
    finally:
        gc.enable()
    assert held - process.memory_info().rss > 50e6
