"""A thread that submits work which was held back to be sent with more, if no more comes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from cubepy.errors import DeviceError

_PATIENCE = 0.002  # seconds


class FlushThread:
    def __init__(self, submit: Callable[[], bool]) -> None:
        """`submit` returns False to be tried again later."""
        self._submit = submit
        self._wanted = threading.Event()
        threading.Thread(target=self._serve, name="cubepy flush", daemon=True).start()

    def call(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()

    def _serve(self) -> None:
        while True:
            self._wanted.wait()
            time.sleep(_PATIENCE)
            self._wanted.clear()
            with contextlib.suppress(DeviceError):  # the queue keeps it for its next user
                if not self._submit():
                    self._wanted.set()
