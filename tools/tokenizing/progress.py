"""A progress bar over bytes, on stderr. A log gets a line every ten seconds in its place."""

import sys
import time

from tqdm import tqdm

LOG_SECONDS = 10


class Progress:
    def __init__(self, description: str, total: int) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._description = description
        self._total = total
        self.done = 0
        self._started = time.monotonic()
        tqdm.monitor_interval = 0  # No thread, since workers are forked.
        self._bar = tqdm(
            desc=description, total=total, unit="B", unit_scale=True, disable=not self._on_terminal
        )
        self._log()

    def _log(self) -> None:
        self._logged = time.monotonic()
        if not self._on_terminal:
            line = tqdm.format_meter(
                self.done,
                self._total,
                self._logged - self._started,
                prefix=self._description,
                ascii=True,
                unit="B",
                unit_scale=True,
            )
            print(line, file=sys.stderr, flush=True)

    def advance(self, size: int) -> None:
        self.done += size
        self._bar.update(size)
        if time.monotonic() - self._logged >= LOG_SECONDS:
            self._log()

    def close(self) -> None:
        self._bar.close()
        if self.done >= self._total:
            self._log()
