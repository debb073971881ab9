"""A process that steps some copies of a game for `Workers`, over its standard input and output."""

import contextlib
import os
import queue
import signal
import sys
import threading
import time

from commrl.core.errors import CommrlError
from commrl.envs.outside.copies import CLOSING_SECONDS, Copies, end_with_children, relay, send


def serve() -> None:
    # A batch system signals every process of a job, and the run needs its games in order to save.
    # So workers ignore signals, and end when the run closes their input. A handler is used
    # because children would inherit SIG_IGN.
    for name in (signal.SIGTERM, signal.SIGINT):
        signal.signal(name, lambda *_: None)
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a game prints or reads must not touch the messages.
    os.dup2(sys.stderr.fileno(), 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue = queue.SimpleQueue()

    def listen() -> None:
        relay(requests, inbox)
        time.sleep(CLOSING_SECONDS / 2)  # a game that hangs must not outlive its run
        end_with_children(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    if (source := inbox.get()) is None:
        return
    with contextlib.closing(Copies(source, None)) as copies, contextlib.suppress(BrokenPipeError):
        for method, calls in iter(inbox.get, None):
            for row, arguments in calls.items():
                try:
                    send(answers, (copies.call(method, {row: arguments})[row],))
                except CommrlError as error:
                    send(answers, error)
                    break


if __name__ == "__main__":
    serve()
    # If the run was killed, only this process can end the processes that a game left behind.
    end_with_children(os.getpid())
