"""How a request gets pages, names them and gives them up. The scheduler adds when.

A request's first `published` pages are full and known to the cache; only it may write the others.
"""

from tandem.cache.names import extend_names, root_name, salted
from tandem.cache.pool import PagePool
from tandem.protocol.status import Capacity
from tandem.scheduler.request import Request


class Paging:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = PagePool(capacity.pages)
        self.root = root_name(capacity.fingerprint)
        self.page_size = capacity.page_size

    def root_of(self, request: Request) -> bytes:
        return salted(self.root, request.cache_salt, request.adapter)

    def cached_prefix(self, request: Request, tokens: int) -> list[int]:
        """The cached whole pages among the request's first `tokens` tokens."""
        extend_names(request.names, self.root_of(request), request.tokens, self.page_size, request.media)
        return self.pool.match(request.names[: request.reusable(tokens) // self.page_size])

    def advance(self, request: Request, computed: int) -> None:
        """Its pages hold `computed` tokens, or will before any step that is scheduled from now on attends."""
        request.computed = computed
        first, full = request.published, min(computed, len(request.tokens)) // self.page_size
        if full > first:
            if full > len(request.names):
                extend_names(
                    request.names, self.root_of(request), request.tokens, self.page_size, request.media
                )
            self.pool.publish(request.pages[first:full], request.names[first:full])
            request.published = full

    def release(self, request: Request) -> None:
        """Take its pages away. No step or transfer may still use them."""
        self.advance(request, request.computed)
        self.pool.release(request.pages, request.output_len if request.started else None)
        request.pages = []
        request.computed = request.published = 0

    def _claim(self, request: Request, cached: list[int], tokens: int, spare: int) -> bool:
        pages = self.pool.claim(cached, -(-tokens // self.page_size), spare)
        if pages is None:
            return False
        request.pages = pages
        request.published = len(cached)
        request.computed = len(cached) * self.page_size
        return True
