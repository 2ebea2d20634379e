"""A comparison that the config declares before any result is seen."""

from upsafe.settings import Name, OneOrMore, Settings, Text


class Declared(Settings):
    """`condition` and `baseline` each name a condition, or a variant for all of its conditions."""

    condition: Text
    baseline: Text
    family: Name = "declared"
    # Benign benchmarks. With them, a condition meets only that of the baseline which refuses them about as often.
    match_on: OneOrMore[Name] | None = None
    # Left out, these are all test benchmarks, and all attacks and `none`.
    benchmarks: OneOrMore[Name] | None = None
    attacks: OneOrMore[Text] | None = None
