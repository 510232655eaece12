"""What a rank is made of, for the features that plug into it."""

from dataclasses import dataclass

from nbdist.runtime.displays import Displays
from nbdist.runtime.errands import Errands
from nbdist.runtime.kernel import RankKernel
from nbdist.runtime.link import Link
from nbdist.runtime.main_thread import MainThread
from nbdist.runtime.origins import Origins
from nbdist.runtime.seat import Seating
from nbdist.runtime.streams import Outlet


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
