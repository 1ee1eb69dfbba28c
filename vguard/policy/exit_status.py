"""The one place that chooses between status 75 and 78 when vguard gives up.

systemd and the shipped recipes start vguard again after 75, and never after 78. So 78 needs certainty.
"""

from vguard.core import exits
from vguard.core.history import History


def give_up_status(history: History, *, hopeless: bool) -> int:
    """`hopeless`: the same launch would fail again. That is never certain of a launch that has served."""
    return exits.HOPELESS if hopeless and not history.has_served else exits.TRY_LATER
