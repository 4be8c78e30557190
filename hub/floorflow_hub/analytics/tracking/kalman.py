"""A constant-velocity Kalman filter whose state is one row of a track array."""

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_common.jit import jit_kernel

MEASUREMENT_STD_METERS = 0.08  # Along each axis.
INITIAL_VELOCITY_STD_MPS = 0.9  # Along each axis.
# Spectral density of the white-noise acceleration, in m²/s³: at rest, and the increase per m/s.
BASE_PROCESS_NOISE = 0.02
PROCESS_NOISE_PER_SPEED = 0.05
STUDENT_T_DEGREES_OF_FREEDOM = 4.0  # Of the innovation.
BIRTH_DENSITY = 4e-3  # Of new tracks, per m². A link's likelihood is compared with it.

# Columns of a track's state. The x and y axes share one 2x2 covariance matrix.
(
    X,
    Y,
    VX,
    VY,
    POSITION_VARIANCE_COLUMN,
    COVARIANCE_COLUMN,
    VELOCITY_VARIANCE_COLUMN,
    LAST_SEEN_COLUMN,
    BIRTH_TIME_COLUMN,
    TRACK_ID_COLUMN,
) = range(10)


@jit_kernel
def initialize_track(
    tracks: Float64Array, row: int, time: float, x: float, y: float, track_id: int
) -> None:
    """Overwrite tracks[row] with a new track at rest at (x, y). Extra columns are zeroed."""
    for column in range(tracks.shape[1]):
        tracks[row, column] = 0
    tracks[row, X], tracks[row, Y] = x, y
    tracks[row, POSITION_VARIANCE_COLUMN] = MEASUREMENT_STD_METERS**2
    tracks[row, VELOCITY_VARIANCE_COLUMN] = INITIAL_VELOCITY_STD_MPS**2
    tracks[row, LAST_SEEN_COLUMN] = tracks[row, BIRTH_TIME_COLUMN] = time
    tracks[row, TRACK_ID_COLUMN] = track_id


@jit_kernel
def predict_covariance(
    tracks: Float64Array, row: int, elapsed_seconds: float
) -> tuple[float, float, float]:
    """Return the position variance, covariance and velocity variance, as F P Fᵀ + Q.

    `elapsed_seconds` is the time since the track's last detection.
    """
    speed = np.sqrt(tracks[row, VX] ** 2 + tracks[row, VY] ** 2)
    noise = (BASE_PROCESS_NOISE + PROCESS_NOISE_PER_SPEED * speed) * elapsed_seconds
    covariance = tracks[row, COVARIANCE_COLUMN]
    velocity_variance = tracks[row, VELOCITY_VARIANCE_COLUMN]
    return (
        tracks[row, POSITION_VARIANCE_COLUMN]
        + elapsed_seconds * (2 * covariance + elapsed_seconds * (velocity_variance + noise / 3)),
        covariance + elapsed_seconds * (velocity_variance + noise / 2),
        velocity_variance + noise,
    )


@jit_kernel
def update_track(tracks: Float64Array, row: int, time: float, x: float, y: float) -> float:
    """Predict tracks[row] forward to `time`, and correct it with the measurement (x, y).

    Returns the distance in meters from the prediction to the measurement.
    """
    elapsed_seconds = max(time - tracks[row, LAST_SEEN_COLUMN], 0.0)
    squared_error = 0.0
    position_variance, covariance, velocity_variance = predict_covariance(
        tracks, row, elapsed_seconds
    )
    position_gain = position_variance / (position_variance + MEASUREMENT_STD_METERS**2)
    velocity_gain = covariance / (position_variance + MEASUREMENT_STD_METERS**2)
    for position_column, velocity_column, measured in ((X, VX, x), (Y, VY, y)):
        predicted = tracks[row, position_column] + tracks[row, velocity_column] * elapsed_seconds
        squared_error += (measured - predicted) ** 2
        tracks[row, position_column] = predicted + position_gain * (measured - predicted)
        tracks[row, velocity_column] += velocity_gain * (measured - predicted)
    tracks[row, POSITION_VARIANCE_COLUMN] = position_variance * (1 - position_gain)
    tracks[row, COVARIANCE_COLUMN] = covariance * (1 - position_gain)
    tracks[row, VELOCITY_VARIANCE_COLUMN] = velocity_variance - velocity_gain * covariance
    tracks[row, LAST_SEEN_COLUMN] = time
    return np.sqrt(squared_error)


@jit_kernel
def compute_student_t_cost(mahalanobis_squared: float) -> float:
    """Return the negative log-density of a bivariate Student's t distribution, up to a constant.

    The tails are heavy because people mostly walk straight and occasionally turn sharply.
    """
    nu = STUDENT_T_DEGREES_OF_FREEDOM
    return (nu + 2) / 2 * np.log1p(mahalanobis_squared / nu)
