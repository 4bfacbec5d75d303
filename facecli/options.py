"""Choices, ranges and defaults that the command line and the library share."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from facecli.errors import FacecliError
from facecli.hints import Argument

Pick = Literal["center", "largest"]
DetectorName = Literal["yunet", "haar", "none"]
Metric = Literal["auto", "none", "fisher", "triplet", "logistic"]
Channels = Literal["rgb", "bgr"]
Mining = Literal["semi-hard", "hard", "random"]
FacePart = Literal["face", "eyes", "nose", "mouth"]
RedactionStyle = Literal["solid", "pixelate", "blur"]

DEFAULT_GALLERY = "faces.gallery"
DEFAULT_ENCODER = "sface"
DEFAULT_EIGENFACE_COUNT = 15  # how many `inspect-eigenfaces` displays
DEFAULT_MIN_FACES = 2  # the size of the smallest group
DEFAULT_FALSE_MATCH_RATE = 1e-4
DEFAULT_MARGIN = 0.2  # of the triplet loss, in squared distance between unit vectors
DEFAULT_REDACTION_STYLE: RedactionStyle = "solid"


@dataclass(frozen=True)
class TrainOptions:
    """The hyperparameters of a gallery's matcher.

    Attributes:
        metric: The metric to learn. "auto" selects one by cross-validation.
        components: The number of eigenfaces, or None to select it from the eigenvalue decay.
        margin: The margin of the triplet loss.
        false_match_rate: The FMR at which the verification threshold is set.
    """

    metric: Metric = "auto"
    components: int | None = None
    margin: float = DEFAULT_MARGIN
    false_match_rate: float = DEFAULT_FALSE_MATCH_RATE


@dataclass(frozen=True)
class Choices:
    """The valid values of a string argument."""

    values: tuple[str, ...]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and value in self.values

    def __str__(self) -> str:
        return " or ".join(map(repr, self.values))


@dataclass(frozen=True)
class IntegerRange:
    """The integers from `minimum` up."""

    minimum: int

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Integral) and int(value) >= self.minimum

    def __str__(self) -> str:
        return f"an integer of at least {self.minimum}"


@dataclass(frozen=True)
class FloatRange:
    """A closed interval of real numbers. NaN is outside it."""

    minimum: float
    maximum: float

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Real) and self.minimum <= float(value) <= self.maximum

    def __str__(self) -> str:
        return f"a number from {self.minimum} to {self.maximum}"


type Constraint = Choices | IntegerRange | FloatRange

# The valid values of each `Recognizer` argument, and of the option with the same name.
CONSTRAINTS: dict[str, Constraint] = {
    "channels": Choices(get_args(Channels)),
    "components": IntegerRange(2),
    "detector": Choices(get_args(DetectorName)),
    "face": IntegerRange(1),
    "false_match_rate": FloatRange(1e-9, 0.1),
    "jobs": IntegerRange(1),
    "margin": FloatRange(0, 4),
    "metric": Choices(get_args(Metric)),
    "min_faces": IntegerRange(1),
    "pick": Choices(get_args(Pick)),
    "region": Choices(get_args(FacePart)),
    "style": Choices(get_args(RedactionStyle)),
    "threshold": FloatRange(-1, 1),
    "top": IntegerRange(1),
}
# Unlike a matcher, `inspect_eigenfaces` can use a single component.
DISPLAYED_COMPONENTS_RANGE = IntegerRange(1)
_NON_NULLABLE_ARGUMENTS = ("channels", "min_faces", "region", "style", "top")


def validate_arguments(**arguments: object) -> None:
    """Check each argument against its entry in `CONSTRAINTS`.

    Raises:
        FacecliError: If a value is invalid. None is valid for an optional argument.
    """
    for name, value in arguments.items():
        validate_argument(name, value, CONSTRAINTS[name])


def validate_argument(name: str, value: object, constraint: Constraint) -> None:
    """Like `validate_arguments`, for one argument with an explicit `constraint`."""
    is_omitted = value is None and name not in _NON_NULLABLE_ARGUMENTS
    if not is_omitted and value not in constraint:
        raise FacecliError(f"{Argument(name)} must be {constraint}, got {value!r}.")
