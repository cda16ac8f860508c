"""Usage: with_faults.py SCRIPT [ARGUMENT...]

Runs a training script as it is, and brings on each fault once. It counts the optimizer's steps in `steps-RANK`, and
lists in `cut` the files under `out` that it found half written.
"""

import os
import resource
import runpy
import signal
import sys
from itertools import count
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

FAULT_STEP = 15
CUT_BYTES = 66_000  # Each example's weights fit in this, and its optimizer's state does not.


def kill_now():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in_next_save():
    """The kernel ends the process in the middle of a large file, and no handler runs."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (CUT_BYTES, CUT_BYTES))


def main():
    rank, steps = int(os.environ["RANK"]), count(1)
    faults = [("killed", 1, kill_now), ("killed-in-save", 0, kill_in_next_save)]
    due = [each for each in faults if not Path(each[0]).exists()][:1]

    if rank == 0:
        Path("cut").write_text(
            " ".join(str(path) for path in Path().glob("out/**/*") if path.stat().st_size == CUT_BYTES)
        )

    def after_step(*_):
        Path(f"steps-{rank}").write_text(str(step := next(steps)))
        for name, victim, fault in due:
            if (rank, step) == (victim, FAULT_STEP):
                Path(name).touch()
                fault()

    register_optimizer_step_post_hook(after_step)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
