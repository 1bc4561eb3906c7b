"""Log lines: an event with named fields, as text or JSON."""

import json
import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path

_LOGGER = logging.getLogger("sageserve")


class _Formatter(logging.Formatter):
    """JSON-encodes values in both formats, so that user input cannot inject a log line."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        fields = getattr(record, "fields", None)
        # Other libraries' messages come through here too, without their tracebacks.
        event, fields = (record.msg, fields) if fields is not None else (record.name, {"message": record.getMessage()})
        if self._as_json:
            return json.dumps({"time": time, "level": level, "event": event, "pid": record.process, **fields})
        return " ".join([time, level, event, *(f"{name}={json.dumps(value)}" for name, value in fields.items())])


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    _LOGGER.setLevel(logging.INFO)


def info(event: str, **fields: object) -> None:
    _LOGGER.info(event, extra={"fields": fields})


def warning(event: str, **fields: object) -> None:
    _LOGGER.warning(event, extra={"fields": fields})


def log_internal_error(error: BaseException) -> None:
    """Log an unexpected error's type and location. Its message is omitted, since it may contain user data."""
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    _LOGGER.error("internal_error", extra={"fields": {"type": type(error).__name__, "at": "".join(locations[-1:])}})
