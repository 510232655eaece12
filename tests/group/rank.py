"""A long-lived rank for the tests: it drives a World as a kernel would.

Requests and replies are lines of JSON on standard input and output.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

from nbdist.group.callsite import thread_frames
from nbdist.group.movers.gloo import gloo_problem
from nbdist.group.world import World
from nbdist.protocol.reports import Cell, Peer


class Rank:
    def __init__(self, device):
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.world = None
        self.namespace = {}
        self.in_cell = False
        signal.signal(signal.SIGINT, self.on_interrupt)

    def on_interrupt(self, *_):
        if self.in_cell:
            raise KeyboardInterrupt

    def open(self, rank, size, port, address="127.0.0.1"):
        self.close()
        store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30), use_libuv=False)
        self.world = World(rank, size, f"pc{rank}", address, store, self.device)
        self.namespace = {"torch": torch, "dist": dist, "time": time, "world": self.world}
        self.namespace.update(rank=rank, world_size=size, device=self.device, __name__="__cell__")
        return self.world.peer

    def close(self):
        if self.world:
            self.world.close()
        self.world, self.namespace = None, {}

    def connect(self, peers, timeout):
        return self.world.connect(msgspec.convert(peers, list[Peer]), timeout)

    def gloo_problem(self):
        return gloo_problem()

    def cell(self, code, cell):
        cell = msgspec.convert(cell, Cell)
        outcome, error = "finished", None
        self.namespace.pop("result", None)
        self.world.begin_cell(cell)
        try:
            try:
                self.in_cell = True
                exec(compile(code, f"<ipython-input-{cell.number}-test>", "exec"), self.namespace)
            finally:
                self.in_cell = False
        except BaseException as raised:
            outcome = "stopped" if isinstance(raised, KeyboardInterrupt) else "raised"
            error = [type(raised).__name__, str(raised), traceback.format_exc()]
        report = self.world.end_cell(outcome)
        return {"result": self.namespace.get("result"), "error": error, "report": report}

    def recover(self, repairs=None):
        return self.world.recover(self.namespace, repairs)

    def stop(self, abort=True):
        if abort:
            self.world.abort()
        signal.raise_signal(signal.SIGINT)

    def is_moving(self):
        """Whether the main thread is past a check, inside a transport."""
        frame = thread_frames()[threading.main_thread().ident]
        return any(at.f_code.co_name == "move" for at, _ in traceback.walk_stack(frame))

    def has(self, name):
        return name in self.namespace

    def define(self, name):
        self.namespace[name] = True


def main():
    torch.set_num_threads(1)
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    # On Windows, loading a DLL can block while another thread reads standard input.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    rank, for_main, lock = Rank(torch.device(sys.argv[1])), queue.SimpleQueue(), threading.Lock()

    def answer(number, method, arguments):
        try:
            action = getattr(rank, method, None) or getattr(rank.world, method)
            reply = msgspec.json.encode([number, action(*arguments), None])
        except Exception:
            reply = msgspec.json.encode([number, None, traceback.format_exc()])
        with lock:
            replies.write(reply + b"\n")

    def listen():
        for line in requests:
            request = json.loads(line)
            if request[1] in ("cell", "recover", "open", "close"):
                for_main.put(request)
            else:
                threading.Thread(target=answer, args=request, name="nbdist-test").start()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answer(*for_main.get())
