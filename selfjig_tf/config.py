"""Settings and their defaults. Imports nothing heavy, so that the command line can show and check them at once."""

from dataclasses import dataclass

from .errors import SelfJigError

DEFAULT_EXTRACTOR = "dinov2-small"
BEST_EXTRACTOR = "dinov2-small+siglip2-base"
PRESET_NAMES = ("default", "best")
MODEL_NAME = "selfjig"
MODEL_DIRECTORY = "saved_models/selfjig"
BASE_DIRECTORY = "saved_models/base"
ADAPTED_EXTRACTOR_DIRECTORY = "saved_models/adapted"
STUDY_DIRECTORY = "studies"
TRAINING_MEMORY_BYTES = 2**30
UNKNOWN_RATE = 0.05
SUGGESTION_COUNT = 10
CLASSIFIERS = ("ridge", "lr", "svm", "softmax")
METHOD_NAMES = (
    *("baseline", "prototype", "flip", "pixel-noise", "feature-noise", "erase", "self-training", "jigsaw"),
    *("self-training-jigsaw", "selfjig", "selfjig-iterated", "selfjig-base", "selfjig-graph"),
)
COMPARED_METHODS = ("baseline", "prototype", "selfjig", "selfjig-graph")
POOL_KINDS = ("even", "skewed", "dominant", "distractors", "none")
STUDY_NAMES = ("main", "ablations", "m-grid", "jigsaws", "shots", "semi-supervised", "low-shot")


@dataclass(frozen=True)
class MethodSettings:
    """Stage 3. For `classifier`, `jigsaws` and `max_blocks`, None selects the method's default."""

    method: str = "selfjig-graph"
    classifier: str | None = None
    jigsaws: int | None = None
    min_blocks: int = 1
    max_blocks: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHOD_NAMES:
            raise SelfJigError(f"method must be one of {', '.join(METHOD_NAMES)}. Received: {self.method}")
        if self.classifier not in (None, *CLASSIFIERS):
            raise SelfJigError(f"classifier must be one of {', '.join(CLASSIFIERS)}. Received: {self.classifier}")
        if min(self.jigsaws or 0, self.seed) < 0:
            raise SelfJigError(f"jigsaws and seed cannot be negative. Received: {self.jigsaws} and {self.seed}")
        if self.max_blocks is not None and not self.min_blocks <= self.max_blocks <= 9:
            raise SelfJigError(f"max_blocks must be from {self.min_blocks} to 9. Received: {self.max_blocks}")


@dataclass(frozen=True)
class EpisodeSettings:
    """The defaults are the paper's miniImageNet protocol. `ways` 0 means every class; `pool_size` is per class."""

    ways: int = 5
    shots: int | tuple[int, ...] = 1
    queries: int = 15
    pool_size: int = 30
    pool: str = "even"
    episodes: int = 600
    seed: int = 0

    def __post_init__(self) -> None:
        if self.pool not in POOL_KINDS:
            raise SelfJigError(f"pool must be one of {', '.join(POOL_KINDS)}. Received: {self.pool}")
        shots = self.shots if isinstance(self.shots, tuple) else (self.shots,)
        if min(*shots, self.episodes) < 1 or min(self.ways, self.pool_size, self.queries, self.seed) < 0:
            raise SelfJigError(f"shots and episodes must be positive, and no count negative. Received: {self}")
        if self.ways == 1:
            raise SelfJigError("ways must be at least 2, or 0 for every class. Received: 1")


@dataclass(frozen=True)
class ServerSettings:
    """`version` None serves the newest. `queue` is the number of requests that may be running or waiting."""

    name: str = MODEL_NAME
    host: str = "127.0.0.1"
    port: int = 8500
    rest_port: int | None = None
    version: int | None = None
    queue: int = 64
    max_message_mb: int = 257  # the largest image file, and the message around it
    poll_seconds: float = 1.0
    grace_seconds: float = 30.0
    upload_timeout_seconds: float = 10.0


@dataclass(frozen=True)
class ClientSettings:
    """`timeout` is in seconds for each request. `ca_file` implies `tls`."""

    name: str = MODEL_NAME
    version: int | None = None
    tls: bool = False
    ca_file: str | None = None
    timeout: float = 120.0
    retries: int = 4
    in_flight: int = 4
    batch_images: int = 8
    batch_bytes: int = 4 * 2**20
