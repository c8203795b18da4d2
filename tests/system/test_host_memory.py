import subprocess
import sys

# In a process of its own: one that has run other tests has free memory to take this from.
FREED_BYTES = """
import gc, psutil
from vllm_worker.system.host_memory import Housekeeper

housekeeper, process = Housekeeper(), psutil.Process()
gc.disable()
cycle = [b"x" * 10_000 + bytes([number % 256]) for number in range(10_000)]
cycle.append(cycle)
held = process.memory_info().rss
del cycle
housekeeper.tidy()
print(held - process.memory_info().rss)
"""


def test_memory_that_a_cycle_holds_goes_back_to_the_host():
    assert int(subprocess.check_output([sys.executable, "-c", FREED_BYTES])) > 50e6
