"""Call a remote tracker on a background thread, so that an outage neither blocks nor stops training."""

import logging
import threading
from typing import Any

from dalideg.base.urls import redact_credentials
from dalideg.training.trackers.tracker import Tracker

logger = logging.getLogger("dalideg")

RETRY_INTERVAL_SECONDS = 5.0


class BackgroundSender:
    """Keeps the latest argument of each tracker method until the call has succeeded."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name = name
        self._tracker = tracker
        self._pending: dict[str, Any] = {}  # method name -> argument, in order of submission
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._send_pending, name=f"dalideg-{name}", daemon=True)
        self._thread.start()

    def submit(self, method: str, argument: Any) -> None:
        with self._condition:
            self._pending[method] = argument
            self._condition.notify()

    def wait_until_sent(self, timeout: float) -> bool:
        """Wait for the submitted `close` call. Return whether every call has succeeded."""
        self._thread.join(timeout)
        return not self._pending

    def _send_pending(self) -> None:
        has_failed = False
        while True:
            with self._condition:
                if has_failed:
                    self._condition.wait_for(lambda: "close" in self._pending, RETRY_INTERVAL_SECONDS)
                self._condition.wait_for(lambda: self._pending)
                calls = dict(self._pending)
            errors = self._try_calls(calls)
            if errors and not has_failed:
                message = redact_credentials(" ".join((str(errors[0]) or repr(errors[0])).split()))
                logger.warning("Logging to %s failed, and the run continues: %.300s", self._name, message)
            has_failed = bool(errors)
            if "close" in calls:
                return

    def _try_calls(self, calls: dict[str, Any]) -> list[Exception]:
        """Make every call, even after one fails, unless the tracker cannot connect. Return the errors."""
        try:
            self._tracker.connect()
        except Exception as error:
            return [error]
        errors = []
        for method, argument in calls.items():
            try:
                getattr(self._tracker, method)(argument)
            except Exception as error:
                errors.append(error)
                continue
            with self._condition:
                if self._pending[method] is argument:
                    del self._pending[method]
        return errors
