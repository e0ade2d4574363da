"""Progress reporting. The library displays nothing; a caller passes a bar factory to `use_bar_factory`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar


class ProgressBar:
    """The part of tqdm's interface that the library uses. This implementation displays nothing."""

    def update(self, n: int) -> None:
        pass

    def set_postfix_str(self, s: str) -> None:
        pass


BarFactory = Callable[[str, int, str], AbstractContextManager[ProgressBar]]
_bar_factory: ContextVar[BarFactory | None] = ContextVar("bar_factory", default=None)


@contextmanager
def use_bar_factory(factory: BarFactory) -> Iterator[None]:
    """Within this block, each long step opens `factory(title, total, unit)`."""
    with _bar_factory.set(factory):
        yield


def open_bar(title: str | None, total: int, unit: str = "images") -> AbstractContextManager[ProgressBar]:
    """A step with no `title` or no work displays nothing."""
    factory = _bar_factory.get()
    return factory(title, total, unit) if factory and title and total else nullcontext(ProgressBar())


def track_progress[Item](items: Iterable[Item], title: str | None, total: int, unit: str = "images") -> Iterator[Item]:
    with open_bar(title, total, unit) as bar:
        for item in items:
            yield item
            bar.update(1)
