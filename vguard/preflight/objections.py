"""Whether a change of vguard's own passes preflight."""

from collections import Counter
from dataclasses import replace

from vguard.core.facts import Facts
from vguard.core.finding import Finding
from vguard.core.launch import Launch
from vguard.preflight.run import run_rules
from vguard.releases.known import treated_as


def objections(before: Launch, after: Launch, facts: Facts) -> list[Finding]:
    """The errors and warnings that `after` has and `before` has not.

    A warning counts, because a failure that is only likely is reason enough not to make a change of one's own accord.
    What `before` has is the user's choice. Findings are matched by rule, since their figures change with the launch.
    """
    old, new = (run_rules(replace(launch, version=treated_as(launch.version)), facts) for launch in (before, after))
    worse: set[str] = set()
    for severities in (("error",), ("error", "warning")):
        had, has = (Counter(each.rule for each in found if each.severity in severities) for found in (old, new))
        worse |= set(has - had)
    return [finding for finding in new if finding.rule in worse and finding.severity in ("error", "warning")]
