"""Watch a job heal itself, in two minutes: `python examples/overnight.py`, from a checkout with PyTorch installed.

Two hosts train examples/resilient_ddp.py, beside two spares. All are processes on this machine.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from loadtest.healing import chaos
from loadtest.healing.cluster import Line

FAULT_SECONDS, FAULTS = 14, chaos.FAULTS[:5]
STEPS = round(len(FAULTS) * FAULT_SECONDS / chaos.STEP_SECONDS)
STORY = re.compile(
    r"^generation .* ended: |seems hung|is benched|to stop after|warm|resume from|has done step"
    r"|has finished|the weights"
)
shown = [""]


def show(line: Line) -> None:
    """Of the agents' lines, those that tell the story, and each only once."""
    text = re.sub(r"^rdzv: [\d-]+ [\d:]+ |^\[\d+\] ", "", line.text)
    if line.source == "fault":
        print(f"\n*** {text}\n", end="", flush=True)
    elif line.source != "server" and STORY.search(text) and (text not in shown or "warm" in text):
        shown.append(text)
        print(f"{line.source}: {text}\n", end="", flush=True)  # Each agent's lines come on a thread of their own.


result = chaos.run(True, STEPS, FAULT_SECONDS, FAULTS, show, by_steps=True)
print("\nTraining once more, with no faults and at full speed.", flush=True)
if result.weights != chaos.undisturbed_weights(STEPS):
    sys.exit("The weights differ.")
print(
    f"The job went through {len(FAULTS)} faults with no person, and ended with the same weights as an undisturbed run."
)
