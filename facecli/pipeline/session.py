"""The resources that all calls of one `Recognizer` share."""

from collections.abc import Callable, Iterable
from pathlib import Path

from facecli.embedding.spec import ModelSpec
from facecli.inference.store import ModelStore
from facecli.parallel import count_usable_cores, map_ordered
from facecli.pipeline.face_pipeline import Pipeline
from facecli.types import Observer


class Session:
    """Holds the model store, a pipeline for each model spec, the thread count and the observer.

    Args:
        models_directory: The location of the model files, or None to download and cache them.
        job_count: The number of worker threads, or None for one on each usable core.
        observer: Receives progress and notes.
    """

    def __init__(
        self, models_directory: Path | None, job_count: int | None, observer: Observer
    ) -> None:
        self.job_count = job_count or count_usable_cores()
        self.observer = observer
        self._store = ModelStore(models_directory, observer.download)
        self._pipelines: dict[ModelSpec, Pipeline] = {}

    def get_pipeline(self, spec: ModelSpec) -> Pipeline:
        """Return the shared pipeline for `spec`. It loads its models on first use."""
        return self._pipelines.setdefault(spec, Pipeline(spec, self._store))

    def map_with_progress[Item, Result](
        self,
        task_name: str,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        item_count: int,
    ) -> list[Result]:
        """Apply `function` to `items` on the worker threads, and return the results in order.

        Args:
            task_name: The label of the progress display.
            function: Must be thread-safe.
            items: Consumed lazily.
            item_count: The total of the progress display.
        """
        self.observer.begin(task_name, item_count)
        results = []
        for result in map_ordered(function, items, self.job_count):
            results.append(result)
            self.observer.advance(1)
        return results
