"""What a rank is made of, for the features that plug into it."""

from dataclasses import dataclass

from nbdist.rank.agent_link import Link
from nbdist.rank.displays import Displays
from nbdist.rank.errands import Errands
from nbdist.rank.kernel import RankKernel
from nbdist.rank.main_thread import MainThread
from nbdist.rank.origins import Origins
from nbdist.rank.printing import Outlet
from nbdist.rank.seating import Seating


@dataclass(frozen=True)
class Parts:
    link: Link
    kernel: RankKernel
    main: MainThread
    errands: Errands
    seating: Seating
    outlet: Outlet
    origins: Origins
    displays: Displays
