"""Ctrl-C that takes effect at once, even in the middle of a compilation or a device loop."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

MESSAGE = "hvp: interrupted"
STATUS = 128 + signal.SIGINT


@contextlib.contextmanager
def exiting_at_once() -> Iterator[None]:
    """Ends the process on Ctrl-C with no clean-up, so the block must not write results.

    Python would raise `KeyboardInterrupt` only once XLA returns, which can take minutes. It
    writes to the wake-up socket immediately, though, and another thread can listen there.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=_listen, args=(reader,), daemon=True)
    listener.start()
    previous = signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(previous)
        # Closing alone would not reach the listener while a forked data loader holds a copy.
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
        reader.close()


def _listen(reader: socket.socket) -> None:
    while received := reader.recv(1):
        if received[0] == signal.SIGINT:
            try:
                os.write(2, f"\n{MESSAGE}\n".encode())
            finally:
                os._exit(STATUS)
