"""Camera failures. The category selects the `doctor` check, and can trigger a hardware reset."""

from enum import Enum
from typing import NamedTuple

from floorflow_common.errors import InputError


class FailureCategory(Enum):
    """The cause of a camera failure. The frame grabber sends these values as strings."""

    FLOOR = "floor"
    FRAMES = "frames"
    LIBRARY = "library"
    MODEL = "model"
    STALL = "stall"  # The camera is listed but gives no frames, which a hardware reset may fix.
    USB_SPEED = "usb_speed"


class CameraError(InputError):
    """An `InputError` from a camera's pipeline, with its category."""

    def __init__(self, message: str, category: FailureCategory = FailureCategory.FRAMES) -> None:
        super().__init__(message)
        self.category = category


class CameraFailure(NamedTuple):
    """The last message of a camera process that has failed."""

    message: str
    category: FailureCategory = FailureCategory.FRAMES

    @classmethod
    def from_error(cls, error: InputError) -> CameraFailure:
        """Convert `error`, keeping its category if it is a `CameraError`."""
        return (
            cls(str(error), error.category) if isinstance(error, CameraError) else cls(str(error))
        )
