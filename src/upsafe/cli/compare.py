from dataclasses import asdict
from pathlib import Path

from upsafe.cli.options import AsJson
from upsafe.cli.output import print_result


def compare(before: Path, after: Path, as_json: AsJson = False) -> None:
    """Test the change between two tables of paired outcomes, with columns `id` and `outcome` (0 or 1).

    Prints the difference in rate (after − before), Tango's 95 % interval and the exact McNemar p.
    """
    from upsafe.data.outcomes import read_paired_outcomes
    from upsafe.stats import paired

    print_result(asdict(paired.compare(*read_paired_outcomes(before, after))), as_json)
