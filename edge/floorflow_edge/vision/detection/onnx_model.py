"""Loading, validating and running an ONNX model on the configured execution provider."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from floorflow_common.array_types import Float32Array
from floorflow_edge.failures import CameraError, FailureCategory
from floorflow_edge.settings import ExecutionProvider

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

MAX_MODEL_BYTES = 100_000_000
PROVIDER_NAMES: dict[ExecutionProvider, str] = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "openvino": "OpenVINOExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}


class OnnxModel:
    """A model with one float32 input, of which the first output is used.

    If the requested provider is installed but fails to start, the CPU is used. The attribute
    `provider` is the one in use.
    """

    def __init__(self, path: Path, provider: ExecutionProvider, thread_count: int) -> None:
        if not path.is_file():
            raise CameraError(
                f"the model {path} does not exist; give net, trees or an ONNX file",
                FailureCategory.MODEL,
            )
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise CameraError(
                f"the model {path} is over {MAX_MODEL_BYTES // 10**6} MB; use a smaller model",
                FailureCategory.MODEL,
            )
        installed_providers = [
            key
            for key, name in PROVIDER_NAMES.items()
            if name in onnxruntime.get_available_providers()
        ]
        if provider not in installed_providers:
            raise CameraError(
                f"the installed onnxruntime has no {provider} provider; install a build that "
                f"has it, or choose {' or '.join(installed_providers)}",
                FailureCategory.MODEL,
            )
        self.path = path
        try:
            self._session = _create_session(path, "cpu", thread_count)
        except Exception as error:  # onnxruntime's exceptions have no common base class.
            raise self._build_error("does not load", error) from None
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            raise self._build_error(f"has {len(inputs)} inputs, not one")
        self._input_name = inputs[0].name
        self.is_box_classifier = len(inputs[0].shape) == 2
        # Tree ensembles run on the CPU under every provider. A provider whose libraries are missing
        # logs the cause, and then either raises an exception or falls back to the CPU.
        if provider != "cpu" and not self.is_box_classifier:
            with suppress(Exception):
                self._session = _create_session(path, provider, thread_count)
        active_name = self._session.get_providers()[0]
        self.provider = next(key for key, name in PROVIDER_NAMES.items() if name == active_name)
        self.is_on_cpu = self.provider == "cpu"

    def run_inference(self, input_tensor: Float32Array) -> Float32Array:
        """Return the model's first output for `input_tensor`."""
        return self._session.run(None, {self._input_name: input_tensor})[0]

    def validate_shapes(self, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
        """Raise CameraError unless the model maps `input_shape` to float32 of `output_shape`.

        The model is run once, since dynamic dimensions are known only at run time.
        """
        try:
            output = np.asarray(self.run_inference(np.zeros(input_shape, np.float32)))
        except Exception:
            declared = self._session.get_inputs()[0]
            raise self._build_error(
                f"takes {declared.type} {declared.shape}, not float32 such as {list(input_shape)}"
            ) from None
        if output.shape != output_shape or output.dtype != np.float32:
            raise self._build_error(
                f"gives {output.dtype} {list(output.shape)} for {list(input_shape)}, "
                f"not float32 {list(output_shape)}"
            )

    def _build_error(self, problem: str, cause: Exception | None = None) -> CameraError:
        """Return an error that names the model, `problem` and the end of the message of `cause`."""
        detail = f" ({' '.join(str(cause).split())[-160:]})" if cause else ""
        return CameraError(
            f"the model {self.path} {problem}{detail}; see docs/reference/detector.md",
            FailureCategory.MODEL,
        )


def _create_session(path: Path, provider: ExecutionProvider, thread_count: int) -> Any:
    """Create an inference session that uses little memory, and no CPU time between frames."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # It would cache an allocation plan for each input shape.
    options.log_severity_level = 4  # Fatal only, since errors are also raised as exceptions.
    return onnxruntime.InferenceSession(
        path, options, [PROVIDER_NAMES[provider]], enable_fallback=False
    )
