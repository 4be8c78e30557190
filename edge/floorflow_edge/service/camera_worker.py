"""The entry point of a camera's process, which `CameraSupervisor` starts.

It receives its settings and then aiming flags. It sends `CameraStartupInfo` and `FrameResult`
messages, and finally None at the end of a file, or a `CameraFailure`.
"""

import os
import signal
import sys
from multiprocessing.connection import Connection

from floorflow_common.errors import InputError
from floorflow_edge.failures import CameraFailure
from floorflow_edge.memory_lock import lock_memory


def main(pipe: Connection) -> None:
    """Process the camera's frames, and send the results to the supervisor through `pipe`."""
    # The service imports this module for its name, and must not load the detector.
    from floorflow_edge.sources.frame_grabber import disable_core_dumps

    from .frame_processing import process_camera_frames

    disable_core_dumps()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The service decides when this process ends.
    lock_memory()
    is_aiming = False

    def poll_aiming() -> bool:
        """Return the supervisor's latest aiming flag, without blocking."""
        nonlocal is_aiming
        while pipe.poll():
            is_aiming = pipe.recv()
        return is_aiming

    try:
        try:
            camera, settings, config_directory, reset_first = pipe.recv()
            for message in process_camera_frames(
                camera, settings, config_directory, poll_aiming, reset_first=reset_first
            ):
                pipe.send(message)
            pipe.send(None)
        except InputError as error:
            pipe.send(CameraFailure.from_error(error))
    except ConnectionError, EOFError:
        os._exit(0)  # The service has exited. The kernel kills the frame grabber.


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
