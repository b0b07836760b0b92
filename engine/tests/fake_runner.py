"""A runner with no model, whose tokens come out right only if every page holds what it should.

A position's "key" is a hash of all tokens up to it, kept in the request's pages. The next token is drawn from
the sum of the keys as they are read back. Like a device, it runs a step some time after the launch.
"""

import threading
from array import array
from collections import deque

import numpy as np

from tandem.protocol.status import Capacity

VOCAB = 50


def keys(tokens):
    key, result = 1, []
    for token in tokens:
        key = (key * 48271 + token + 1) % 2147483647
        result.append(key)
    return result


def expected(prompt, count, stop_tokens=()):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(sum(keys(tokens)) % VOCAB)
        if tokens[-1] in stop_tokens:
            break
    return tokens[len(prompt) :]


def prompt_of(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([seed, length]).integers(vocab, size=length).tolist()


class FakeRunner:
    def __init__(self, pages=64, page_size=4, max_running=8, step_tokens=32, max_model_len=None, name="fake"):
        context = max_model_len or pages * page_size
        self.capacity = Capacity(name, context, VOCAB, page_size, pages, max_running, step_tokens)
        self.memory = np.zeros((pages, page_size), np.int64)
        self.steps = []
        self.pending = deque()
        self.tables = {}  # row -> page ids, as of the last launch
        self.allowed = None  # a semaphore, to let steps end one at a time
        self._rows = {}

    def gate(self):
        self.allowed = threading.Semaphore(0)
        return self

    @property
    def pages(self):
        import torch

        return torch.from_numpy(self.memory.view(np.uint8))

    def idle(self):
        return False

    def launch(self, step):
        capacity = self.capacity
        assert len(self.pending) <= capacity.stages
        assert 0 < sum(step.counts) <= capacity.step_tokens and min(step.counts) > 0
        assert len(set(step.rows)) == len(step.rows) and max(step.rows) < capacity.max_running
        for admission in step.admissions:
            self.tables[admission.row] = []
        for added in step.pages:
            self.add_pages(*added)
        self.steps.append(step)
        self.pending.append(FakeStep(self, step, [self.tables[row] for row in step.rows]))
        return self.pending[-1]

    def add_pages(self, row, group, first, pages):
        assert (group, first) == (0, len(self.tables[row]))
        self.tables[row] = self.tables[row] + pages

    def execute(self, step, tables):
        size = self.capacity.page_size
        for admission in step.admissions:
            self._rows[admission.row] = array("i", admission.tokens).tolist()
        entries = list(zip(step.rows, step.starts, step.counts, tables, strict=True))
        for row, start, count, table in entries:
            assert start + count <= min(len(self._rows[row]), self.capacity.max_model_len - 1)
            for position, key in enumerate(keys(self._rows[row])[start : start + count], start):
                self.memory[table[position // size], position % size] = key
        sampled = []
        for row, start, count, table in entries:
            sampled.append(int(self.memory[table].ravel()[: start + count].sum()) % VOCAB)
            if start + count == len(self._rows[row]):
                self._rows[row].append(sampled[-1])
        return sampled


class FakeStep:
    unsampled = False

    def __init__(self, runner, step, tables):
        self.runner, self.step, self.tables = runner, step, tables
        self.ended = False
        self.polls = 0

    def written_pages(self):
        size = self.runner.capacity.page_size
        entries = zip(self.step.starts, self.step.counts, self.tables, strict=True)
        return [page for at, n, table in entries for page in table[at // size : (at + n - 1) // size + 1]]

    def results(self):
        return ()

    def done(self):
        self.polls += 1
        if not self.ended:
            allowed = self.runner.allowed
            self.ended = allowed.acquire(blocking=False) if allowed else self.polls > 2
        return self.ended

    def tokens(self):
        if self.runner.allowed and not self.ended:
            self.runner.allowed.acquire()
        assert self.runner.pending.popleft() is self
        return self.runner.execute(self.step, self.tables)
