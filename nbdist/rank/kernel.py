"""ipykernel, with its Jupyter messages handed to a function instead of to sockets.

So a rank opens no Jupyter port, and its output and its cell's end travel in one order.
"""

import contextlib
import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from jupyter_client.session import Session
from traitlets.config import Config

from nbdist.patches.import_hook import on_import
from nbdist.rank import history
from nbdist.rank.output_hooks import OutputHooks
from nbdist.rank.tracebacks import job_traceback

Publish = Callable[[dict[str, Any]], None]


class _RelaySession(Session):
    publish: Publish

    def send(  # type: ignore[override]
        self,
        stream: object,
        msg_or_type: dict[str, Any] | str,
        content: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        ident: object = None,
        buffers: list[bytes] | None = None,
        metadata: dict[str, Any] | None = None,
        **_: object,
    ) -> dict[str, Any]:
        message = msg_or_type
        if isinstance(message, str):
            message = self.msg(message, content, parent, metadata=metadata)
        message["buffers"] = buffers or []
        self.publish(message)
        return message


class RankShell(ZMQInteractiveShell):
    """Lets the cell runner watch each statement, and keeps a cell's traceback for its report."""

    output_hooks: OutputHooks
    around_statement: Callable[[], Any]
    skip_traceback: Callable[[], bool]
    tracebacks: list[tuple[BaseException, list[str]]]  # Drawn, and not yet shown.
    starting_names: dict[str, Any]  # They come back after `%reset`.

    def init_instance_attrs(self) -> None:
        super().init_instance_attrs()
        self.tracebacks = []
        self.starting_names = {}
        self.compile = CachingCompiler()  # Unlike ipykernel's, it names files by cell number.

    def init_events(self) -> None:
        super().init_events()
        self.events.register("post_run_cell", lambda _: history.trim(self))

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.user_ns.update(self.starting_names)

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> Any:
        with self.around_statement():
            return await super().run_code(code_obj, result, async_=async_)

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        if self.skip_traceback():
            return
        kind, error, whole = sys.exc_info()
        if kind and error and (part := job_traceback(whole)):
            super().showtraceback((kind, error, part), tb_offset=0)
        else:
            super().showtraceback(*args, **kwargs)

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        if not any(take(evalue, stb) for take in self.output_hooks.tracebacks):
            self.tracebacks.append((evalue, stb))

    def _format_exception_for_storage(self, exception: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return {}  # IPython would format every traceback again, for a history that nobody reads.

    def ask_exit(self) -> None:
        print("A rank ends with %dist_shutdown or %dist_restart, not with exit.", file=sys.stderr)

    def enable_gui(self, gui: str | None = None) -> None:
        if gui not in (None, "inline"):
            raise ValueError(f"A rank has no screen for {gui}: use %matplotlib inline.")


class RankKernel(IPythonKernel):
    shell: RankShell
    session: Session
    prompt: Callable[[str, bool], str]

    def raw_input(self, prompt: object = "") -> str:
        return self.prompt(str(prompt), False)

    def getpass(self, prompt: str = "Password: ", stream: object = None, **_: object) -> str:
        return self.prompt(prompt, True)


def _prefer_text_progress_bars() -> None:
    # A widget bar is saved at 0%. A text bar is labelled with its rank, and is saved as it ended.
    with contextlib.suppress(ImportError):
        sys.modules["tqdm.autonotebook"] = importlib.import_module("tqdm.std")


def start_kernel(publish: Publish) -> RankKernel:
    on_import("tqdm", _prefer_text_progress_bars)  # It may be installed only later.
    session = _RelaySession()
    session.publish = publish
    config = Config(
        HistoryManager={"enabled": False},
        InteractiveShell={"display_page": True},  # `len?` as output, since there is no pager.
    )
    # debugpy is slow to import, and serves only a debugger that a rank cannot have.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    try:
        return RankKernel.instance(
            config=config,
            session=session,
            log=logging.getLogger("nbdist"),
            shell_class=RankShell,
        )
    finally:
        del sys.modules["debugpy"]
