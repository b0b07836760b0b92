"""A link between two ranks. Each kind of message has a queue of its own, since each has its own thread."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue

from tandem.parallel.messages import AdapterWork, Beat, Message, PageWork, ToRank, Want, Work
from tandem.protocol.connection import Connection
from tandem.protocol.framing import encode

RANK_PATH = "/link/rank"
MAX_BACKLOG_BYTES = 8 << 30  # steps bring pixels. A rank that stops reading is found by its silence.


class Link:
    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self._connection = rank, connection
        connection.most_backlog_bytes = MAX_BACKLOG_BYTES
        self.work: SimpleQueue[Work] = SimpleQueue()
        self.page_work: SimpleQueue[PageWork] = SimpleQueue()
        self.adapter_work: SimpleQueue[AdapterWork] = SimpleQueue()
        self.wants: SimpleQueue[Want] = SimpleQueue()
        self.ready = False
        self.silence = 0  # beats of our own since its last message

    def send(self, message: Message | bytes) -> None:
        self._connection.send(message if isinstance(message, bytes) else encode(message))

    def read(self, messages: Iterator[ToRank], handle: Callable[["Link", ToRank], None]) -> None:
        """Until the link ends. `handle` is told of each `Want`, and of all that has no queue."""
        for message in messages:
            self.silence = 0
            if isinstance(message, Work):
                self.work.put(message)
            elif isinstance(message, PageWork):
                self.page_work.put(message)
            elif isinstance(message, AdapterWork):
                self.adapter_work.put(message)
            elif isinstance(message, Beat):
                self.ready |= message.ready
            else:
                if isinstance(message, Want):
                    self.wants.put(message)
                handle(self, message)
