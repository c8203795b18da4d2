"""Eight workers fetch one model to one volume at once. No file may ever be wrong.

python -m benchmarks.store_kill [--rounds 50]

Each seeded round turns the leases off and kills workers at random moments. A first round, with
leases and without kills, must download every file exactly once.
"""

import argparse
import sys

from testbed import kill_rounds

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    sys.exit(kill_rounds.run(parser.parse_args().rounds))
