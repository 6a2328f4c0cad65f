"""Prints what each vendor's compiler makes of cubepy's kernels, and fails if one is refused or loses its stores.

registers, spills   The driver's own statistics, in its own units
in loops            Instructions inside any loop that read or write scratch memory: spills, fills and local arrays
FMAs                Multiply-adds for each unit in one turn of the main loop, which is the one with the most
per FMA             That loop's instructions for each of them. An inner loop counts once, and so does each branch.
matrix              Matrix instructions
"""

import argparse
import json
import sys
from pathlib import Path

from tests.vendor_rig import table
from tests.vendor_rig.gpus import GPUS

parser = argparse.ArgumentParser(
    "python -m tests.vendor_rig", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("--gpus", nargs="+", default=["*"], metavar="GLOB", help=", ".join(GPUS))
parser.add_argument("--cases", nargs="+", default=[], metavar="GLOB", help="such as matmul, conv*/f16 or */mobile")
parser.add_argument("--dump", type=Path, metavar="FOLDER", help="write the drivers' listings there")
parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows there, with all the drivers' statistics")
options = parser.parse_args()

if options.dump:
    options.dump.mkdir(parents=True, exist_ok=True)
gpus = list(dict.fromkeys(table.matching(GPUS, options.gpus)))
rows = table.compile_on_each(gpus, options.cases, options.dump and str(options.dump.resolve()))
if options.json:
    options.json.write_text(json.dumps(rows, indent=1))
print(table.render(rows))
sys.exit("\n".join(table.failures(rows)) or None)
