"""Whole pages of a worker whose ranks each hold a piece of every page: some layers, and some heads.

Tiers and peers see only whole pages, at the replica's leader. So a page's bytes never depend on the sharding,
and workers of any shardings exchange them. They move on a thread, a stream and a process group of their own.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.parallel.link import Link
from tandem.parallel.messages import ReadPages, WritePages, Written
from tandem.parallel.ranks import Group

BATCH_BYTES = 64 << 20


class Piece(NamedTuple):
    layers: slice
    heads: slice

    def of(self, pages: Tensor) -> Tensor:
        """pages: [pages, layers, planes, heads, page_size, width]."""
        return pages[:, self.layers, :, self.heads]


class OwnPieces:
    """One rank's pool: [pages, its layers, planes, its heads, page_size, width]."""

    def __init__(self, pool: Tensor, group: Group) -> None:
        self.pool, self.group = pool, group
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def take(self, pages: list[int]) -> Tensor:
        return torch.stack([self.pool[page] for page in pages])

    def put(self, pages: list[int], pieces: Tensor) -> None:
        for page, piece in zip(pages, pieces, strict=True):
            self.pool[page] = piece

    @contextmanager
    def copying(self) -> Iterator[None]:
        """What is launched within has ended afterwards."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.pool.device), torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def serve(self, leader: Link) -> None:
        """For a follower. It never returns."""
        while True:
            work = leader.page_work.get()
            with self.copying():
                if isinstance(work, ReadPages):
                    self.group.send(self.take(work.pages), 0)
                elif isinstance(work, WritePages):
                    pieces = self.pool.new_empty(len(work.pages), *self.pool.shape[1:])
                    self.put(work.pages, self.group.receive(pieces, 0))
            if isinstance(work, WritePages):
                leader.send(Written())


class WholePages:
    """Stands where a worker of one rank has the uint8 tensor [pages, page_bytes]. Any thread may use it."""

    def __init__(
        self,
        own: OwnPieces,
        page_shape: Sequence[int],
        pieces: Sequence[Piece],
        links: Sequence[Link],
        tails: Tensor,
    ) -> None:
        """`pieces` are those of the replica's ranks, the leader's first. `links` lead to the others.

        tails: uint8 [pages, bytes], the end of each page, which the leader alone holds
        """
        self._own, self._page_shape, self._pieces, self._links = own, page_shape, pieces, links
        self._tails, self._split = tails, torch.Size(page_shape).numel() * own.pool.itemsize
        self.shape = torch.Size([len(own.pool), self._split + tails.shape[1]])
        self.device, self.is_cuda = own.pool.device, own.pool.is_cuda
        self._lock = threading.Lock()

    def numel(self) -> int:
        return self.shape.numel()

    def warm_up(self) -> None:
        """Zero the first page, and read it back. No step may be running.

        NCCL connects ranks, and CUDA loads kernels, at first use. Both may wait for the device, which during
        a step may be waiting for another rank.
        """
        page = torch.zeros(self.shape[1], dtype=torch.uint8)
        for count in (1, 2):  # stacking one page and stacking several take different kernels
            self.write([0] * count, [page] * count)
            self.read([0] * count, [page] * count)

    def read(self, pages: Sequence[int], targets: Sequence[Tensor]) -> None:
        """Copy pages into uint8 tensors [page_bytes] on the host or the device, and wait."""
        own, pieces = self._own, self._pieces
        # Of the ranks that hold the same heads, or the same latents, the first is asked.
        asked = [index for index in range(1, len(pieces)) if pieces.index(pieces[index]) == index]
        for batch, tensors in self._batches(pages, targets):
            with self._lock, own.copying():
                for index in asked:
                    self._links[index - 1].send(ReadPages(batch))
                whole = own.pool.new_empty(len(batch), *self._page_shape)
                pieces[0].of(whole).copy_(own.take(batch))
                for index in asked:
                    place = pieces[index].of(whole)
                    place.copy_(own.group.receive(place.new_empty(place.shape), index))
                for target, joined, page in zip(tensors, _as_bytes(whole), batch, strict=True):
                    target[: self._split].copy_(joined, non_blocking=True)
                    target[self._split :].copy_(self._tails[page], non_blocking=True)

    def write(self, pages: Sequence[int], sources: Sequence[Tensor]) -> None:
        """The reverse of `read`. Every rank has its piece when it returns."""
        own, pieces = self._own, self._pieces
        for batch, tensors in self._batches(pages, sources):
            with self._lock:
                for link in self._links:
                    link.send(WritePages(batch))
                with own.copying():
                    whole = own.pool.new_empty(len(batch), *self._page_shape)
                    for joined, page, source in zip(_as_bytes(whole), batch, tensors, strict=True):
                        joined.copy_(source[: self._split], non_blocking=True)
                        self._tails[page].copy_(source[self._split :], non_blocking=True)
                    for index in range(1, len(pieces)):
                        own.group.send(pieces[index].of(whole).contiguous(), index)
                    own.put(batch, pieces[0].of(whole))
                for link in self._links:
                    link.page_work.get()

    def _batches(
        self, pages: Sequence[int], tensors: Sequence[Tensor]
    ) -> Iterator[tuple[list[int], Sequence[Tensor]]]:
        each = max(1, BATCH_BYTES // self.shape[1])
        for first in range(0, len(pages), each):
            yield list(pages[first : first + each]), tensors[first : first + each]


Pages = Tensor | WholePages  # a worker's device cache, as tiers know it


def _as_bytes(pages: Tensor) -> Tensor:
    return pages.flatten(1).view(torch.uint8)
