"""The pool of KV pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Counts references to pages, and remembers full pages by a key of their content.

    A page is in exactly one state: held (referenced), idle (unreferenced but still findable by
    its key) or blank. A page with a key is never written again until it has been evicted.
    """

    def __init__(self, num_pages: int) -> None:
        self._references = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))  # a stack, so that few pages are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.freed = 0  # times that a page's last holder has let it go

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return len(self._references) - self.available

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of leading keys that is cached."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def shortfall(self, count: int, shared: Iterable[int]) -> int:
        """How many more pages must be available to hold `shared` and `count` fresh ones."""
        return count + sum(page in self._idle for page in shared) - self.available

    def take(self, count: int, shared: Iterable[int] = (), spare: int = 0) -> list[int] | None:
        """Hold the `shared` pages and then `count` fresh ones, or none unless `spare` remain."""
        pages = list(shared)
        if self.shortfall(count + spare, pages) > 0:
            return None
        for page in pages:
            self._idle.pop(page, None)
        pages += [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._references[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable. Of two pages with the same content, the first one stays."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Make the pages of these keys, where there are any, unfindable again."""
        for key in keys:
            if (page := self._page_of.pop(key, None)) is None:
                continue
            del self._key_of[page]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is then evicted from its end, and the rest stays usable.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            self.freed += 1
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
