"""How many places in a batch hooks/scheduler.py keeps from jobs with many sequences."""

# Set unless the owner has chosen a scheduling policy. Any priority above 0 then marks bulk work.
SHARES_ENGINE = "_WORKER_SHARES_ENGINE"
SPARE_PLACES = 2


def spare_of(places: int) -> int:
    if places >= 64:
        return SPARE_PLACES
    return 1 if places >= 8 else 0
