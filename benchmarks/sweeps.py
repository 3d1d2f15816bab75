"""How often `report` names the setting that makes runs fail, and how often it names one where none does.

python -m benchmarks.sweeps [SWEEPS]    # of each design; under a minute for the default 500
"""

import logging
import sys

from benchmarks.paired import print_row
from tests.core.generated_sweeps import DESIGNS, share_named_alone, share_with_a_rule

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sweeps = int(sys.argv[1]) if sys.argv[1:] else 500
    print_row("settings", "the cause is named alone", "random failures get a rule")
    print_row(*["---"] * 3)
    for name, design in DESIGNS.items():
        print_row(name, f"{share_named_alone(design, sweeps):.1%}", f"{share_with_a_rule(design, sweeps):.1%}")
