"""The agent installs for all its ranks. Most never do, so that code is imported on first use."""

from nbdist.agent.agent_host import AgentHost
from nbdist.features.install import messages as m
from nbdist.net.dispatcher import Caller


def install(host: AgentHost) -> None:
    aside, step = host.own_thread("install"), ""

    def show(text: str) -> None:
        nonlocal step
        step = text

    def begin(request: m.InstallPackages, caller: Caller) -> None:
        check = host.transfers.pulse(request.transfer)

        def work() -> m.Installed:
            from nbdist.features.install.installing import install_packages

            try:
                return install_packages(request, check, show)
            finally:
                show("")

        aside(lambda: caller.answer(work))

    host.on(m.InstallPackages, begin)
    host.serve(m.GetInstallProgress, lambda _: step)
