"""One rank as stalls, their causes and who woke whom. Only this package knows of folding."""

from gilmon.analysis.timeline.indirect import IndirectWaits, indirect_waits
from gilmon.analysis.timeline.kinds import Account, Evidence, Needs
from gilmon.analysis.timeline.ledger import Costs, Ledger
from gilmon.analysis.timeline.paths import Paths
from gilmon.analysis.timeline.stalls import Causes, Stalls, Weighted, blame, explained
from gilmon.analysis.timeline.timeline import Timeline

__all__ = [
    "Account", "Causes", "Costs", "Evidence", "IndirectWaits", "Ledger", "Needs", "Paths", "Stalls",
    "Timeline", "Weighted", "blame", "explained", "indirect_waits",
]  # fmt: skip
