"""How boxes move: a Kalman filter with constant velocity, and what it costs to take two boxes for one object.

A place is a box's centre in pixels and the logarithms of its width and height. Times are in seconds and spreads in box
sizes, so that nothing depends on the resolution or the frame rate. A cost is a negative log-likelihood. Unlike IoU, it
still ranks boxes that do not overlap, as those of a fast object in few frames do.
"""

from typing import NamedTuple

import numpy as np

from detpost.arrays import Floats, Ints
from detpost.core.boxes import centres_of

# Standard deviations: of the centre's x and y, and of the width and the height.
JITTER = np.array([0.06, 0.06, 0.15, 0.08])  # of a detector's box
FIRST_SPEED = np.array([3.0, 3.0, 0.6, 0.6])  # of an object that has been seen once
FAST_SPEED = np.array([30.0, 30.0, 0.6, 0.6])  # likewise, of a ball or a bird, if nothing nearer continues it
ACCELERATION = np.array([0.25, 0.25, 0.2, 0.2])  # the change of speed in a second, of an object at rest

_JITTER_VARIANCE, _ACCELERATION_VARIANCE = JITTER**2, ACCELERATION**2
# Fast objects change their speed more. A row holds the shares of one coordinate's squared velocity
# that add to the variance of each.
_SWERVE = np.array([[0.3, 0.03, 0.02, 0.02], [0.03, 0.3, 0.02, 0.02], [0, 0, 0.3, 0], [0, 0, 0, 0.3]])
_LOG_UNITS = np.eye(4, k=-2)  # turns a place into the logarithms of its width, its height, 1 and 1
_REVERSAL_COST = 8.0  # from a speed of one box size a second on
_DEGREES_OF_FREEDOM = 6  # of Student's t, since a box that is half hidden lies far off and is still the same object


class Motion(NamedTuple):
    """The filter's state for some objects. Each field is (..., 4)."""

    place: Floats
    velocity: Floats
    place_variance: Floats
    covariance: Floats
    velocity_variance: Floats

    @classmethod
    def first_seen_at(cls, places: Floats, speed: Floats = FIRST_SPEED) -> "Motion":
        zeros = np.zeros(places.shape)
        return cls(places, zeros, zeros + _JITTER_VARIANCE, zeros, zeros + speed**2)

    def after(self, seconds: Floats, units: Floats) -> "Motion":
        """Predict each object some seconds ahead."""
        time = seconds.repeat(4).reshape(-1, 4)  # arrays of one shape are several times as fast to combine
        noise = _noise(self.velocity / units) * time
        return Motion(
            self.place + self.velocity * time,
            self.velocity,
            self.place_variance + time * (2 * self.covariance + time * (self.velocity_variance + noise / 3)),
            self.covariance + time * (self.velocity_variance + noise / 2),
            self.velocity_variance + noise,
        )

    def seen_at(self, rows: Ints, places: Floats) -> "Motion":
        """Correct the predictions in these rows by the places where their objects were found."""
        place, velocity, place_variance, covariance, velocity_variance = np.array(self).take(rows, 1)
        variance = place_variance + _JITTER_VARIANCE
        surprise = (places - place) / variance
        remaining = _JITTER_VARIANCE / variance
        return Motion(
            place + place_variance * surprise,
            velocity + covariance * surprise,
            place_variance * remaining,
            covariance * remaining,
            velocity_variance - covariance**2 / variance,
        )


def places_of(boxes: Floats) -> Floats:
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    return np.concatenate([centres_of(boxes), np.log(sizes)], axis=1)


def units_of(places: Floats) -> Floats:
    """Return what each coordinate's spread is measured in: the width, the height, and 1 for the logarithms."""
    units: Floats = np.exp(places @ _LOG_UNITS)
    return units


def match_costs(predicted: Motion, units: Floats, places: Floats) -> Floats:
    """Return the cost of each of n predictions for each of m places, as (n, m)."""
    variance = predicted.place_variance + _JITTER_VARIANCE
    weights = 1 / (variance * units**2)
    weighted = weights * predicted.place
    # The squared distances are expanded, since an array of (n, m, 4) would be large in a crowd.
    distances = weights @ (places**2).T - 2 * weighted @ places.T + (weighted * predicted.place).sum(1, keepdims=True)
    return _cost(np.maximum(distances, 0), variance[:, None])


def gap_costs(before: Motion, after: Motion, seconds: Floats) -> Floats:
    """Return the cost of taking each pair, of an object that was lost and one that was found later, for the same."""
    time = seconds[:, None]
    units = units_of((before.place + after.place) / 2)
    velocity, _ = _mean_velocity(before, after, 0)
    noise = _noise(velocity / units) * time
    velocity, velocity_variance = _mean_velocity(before, after, noise / 2)
    variance = 2 * _JITTER_VARIANCE + time**2 * (velocity_variance - noise / 6)
    off_course = ((after.place - before.place - velocity * time) / units) ** 2 / variance
    turn = ((after.velocity - before.velocity) / units) ** 2
    turn /= before.velocity_variance + after.velocity_variance + noise
    # What leaves the image one way and comes in the other way is mostly two objects, however well the places fit.
    opposition: Floats = -(before.velocity * after.velocity / units**2)[:, :2].sum(1)
    costs = _cost(off_course.sum(1) + turn[:, :2].sum(1), variance)
    costs += _REVERSAL_COST * opposition.clip(0, 1)
    return costs


def rest_costs(before: Floats, after: Floats) -> Floats:
    """As `gap_costs`, for the places of objects that do not move, so that time adds no doubt."""
    variance = 2 * _JITTER_VARIANCE
    return _cost((((after - before) / units_of(before)) ** 2 / variance).sum(1), variance)


def _mean_velocity(before: Motion, after: Motion, noise: Floats | float) -> tuple[Floats, Floats]:
    """Weigh the velocities at the two ends of a gap by their certainty. Return the result and its variance."""
    variance_before, variance_after = before.velocity_variance + noise, after.velocity_variance + noise
    share = variance_after / (variance_before + variance_after)
    return share * before.velocity + (1 - share) * after.velocity, share * variance_before


def _noise(velocity: Floats) -> Floats:
    """Return the variance that a second adds to a velocity, which is in box sizes."""
    noise: Floats = _ACCELERATION_VARIANCE + velocity**2 @ _SWERVE
    return noise


def _cost(squared_distances: Floats, variance: Floats) -> Floats:
    """The second term makes a vague prediction pay for fitting many boxes."""
    misfit = (_DEGREES_OF_FREEDOM + 4) / 2 * np.log1p(squared_distances / _DEGREES_OF_FREEDOM)
    cost: Floats = misfit + np.log(variance / _JITTER_VARIANCE).sum(-1) / 2
    return cost


def best_assignment(gains: Floats) -> tuple[Ints, Ints]:
    """Pair rows with columns, each at most once, for the highest sum. Only pairs that gain something count."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(np.maximum(gains, 0), maximize=True)
    is_gain = gains[rows, columns] > 0
    return rows[is_gain], columns[is_gain]
