"""Real JupyterLab on loopback, driven in headless Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary
from playwright.sync_api import expect, sync_playwright

from nbdist.machine.processes import ProcessTree
from tests.support.requirements import require
from tests.support.waiting import wait_for
from tests.support.workers import free_ports

_QUIET_CHROMIUM = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_QUIET_LAB = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "completer-extension/manager": {"providerTimeout": 60_000},  # For a crowded machine.
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_PATIENCE_MS = 90_000
_NUMBERED = re.compile(r"\[[0-9]+\]")


class Lab:
    def __init__(self, page, log, folder, environment):
        self.page, self.log, self.folder, self.environment = page, log, folder, environment

    def await_notebook(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )

    def save(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")

    def reload(self, meanwhile=lambda: None):
        self.save()
        address = self.page.url
        self.page.goto("about:blank")
        meanwhile()
        self.page.goto(address)
        self.await_notebook()

    def redraw_missed_widgets(self):
        """ipywidgets polls 2 s for a model, and misses one that arrives during its last pause.

        An output that says so is drawn once more. A model that is really missing fails again.
        """
        self.page.evaluate(
            """() => {
                const waiting = new Set(window.jupyterapp.shell.currentWidget.content.widgets);
                setInterval(() => waiting.forEach(cell => {
                    if (cell.outputArea?.node.textContent.includes("model not found")) {
                        waiting.delete(cell);
                        cell.model.outputs.fromJSON(cell.model.outputs.toJSON());
                    }
                }), 200);
            }"""
        )

    @contextmanager
    def opened(self, name, text):
        """Another notebook, trusted and with a new kernel. Gives the whole of its page."""
        (self.folder / name).write_text(text, encoding="utf-8")
        with NotebookNotary(data_dir=self.environment["JUPYTER_DATA_DIR"]) as notary:
            notary.sign(nbformat.reads(text, nbformat.NO_CONVERT))
        self._open(name)
        try:
            panel = self.page.evaluate("() => window.jupyterapp.shell.currentWidget.id")
            yield self.page.locator(f"[id='{panel}']")
        finally:
            self.page.evaluate(
                """async () => {
                    const panel = window.jupyterapp.shell.currentWidget;
                    await panel.sessionContext.shutdown();
                    panel.dispose();
                }"""
            )
            self._open("demo.ipynb")

    def _open(self, name):
        self.page.evaluate(
            """async path => {
                const panel = await window.jupyterapp.commands.execute("docmanager:open", {path});
                await panel.sessionContext.ready;
            }""",
            name,
        )
        self.await_notebook()

    def restart_kernel(self):
        self.page.evaluate(
            "() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()"
        )

    def write(self, code):
        """A new last cell, with the cursor at its end."""
        index = self.page.evaluate(
            """source => {
                const notebook = window.jupyterapp.shell.currentWidget.content;
                const index = notebook.widgets.length;
                const cell = {cell_type: "code", source, metadata: {trusted: true}};
                notebook.model.sharedModel.insertCell(index, cell);
                notebook.activeCellIndex = index;
                return index;
            }""",
            code,
        )
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(index)
        cell.locator(".cm-content").click()
        self.page.keyboard.press("ControlOrMeta+End")
        return cell

    def begin(self, code):
        cell = self.write(code)
        self.page.keyboard.press("ControlOrMeta+Enter")
        return cell

    def wait(self, cell):
        cell.locator(".jp-InputPrompt", has_text=_NUMBERED).wait_for()
        return cell

    def run(self, code):
        cell = self.wait(self.begin(code))
        assert not error_of(cell).count(), output_of(cell).inner_text()
        return cell

    def stop(self, cell):
        self.page.locator("[data-command='notebook:interrupt-kernel']").first.click()
        return self.wait(cell)


def output_of(cell):
    return cell.locator(".jp-Cell-outputArea")


def error_of(cell):
    return cell.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Error")


@contextmanager
def opened_lab(folder: Path, scale=1):
    chromium = shutil.which("chromium")
    require(chromium, "the browser tests need chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    port, token, log = free_ports(), secrets.token_hex(16), folder / "server.log"
    work, environment = _prepare_notebook(folder), os.environ | _private_folders(folder)
    with log.open("wb") as output:
        server = ProcessTree(
            [
                *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
                *("--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"),
                *("--expose-app-in-browser", *_QUIET_LAB),
            ],
            cwd=work,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET_CHROMIUM)
            size = {"width": 1100, "height": 900}
            page = browser.new_page(viewport=size, device_scale_factor=scale)
            page.set_default_timeout(_PATIENCE_MS)
            wait_for(lambda: "is running at" in log.read_text(), "JupyterLab to start", 120)
            page.goto(f"http://127.0.0.1:{port}/doc/tree/demo.ipynb?token={token}")
            lab = Lab(page, log, work, environment)
            lab.await_notebook()
            yield lab
    finally:
        server.end()


def _prepare_notebook(folder):
    kernel = {"name": "python3", "display_name": "Python 3"}
    empty = {"cells": [], "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    (folder / "work").mkdir()
    (folder / "work" / "demo.ipynb").write_text(json.dumps(empty))
    return folder / "work"


def _private_folders(folder):
    for plugin, values in _SETTINGS.items():
        file = folder / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    names += "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "NBDIST_HOME"
    return {name: str(folder / name) for name in names}
