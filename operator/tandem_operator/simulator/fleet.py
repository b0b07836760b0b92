"""The simulated workers of a service, and the router in front of them.

Requests are placed as a router with no cache hits places them: a stream on the worker with the fewest
requests, and a prompt on the prefill worker with the shortest queue. Pages move in no time.
"""

from collections.abc import Mapping, Sequence
from heapq import heapify, heapreplace

from tandem.config.engine import Role
from tandem_operator import plan
from tandem_operator.autoscaler import Flip, Pod, Sample
from tandem_operator.autoscaler.readings import ROUTER_COUNTERS, ROUTER_GAUGES
from tandem_operator.simulator.scenario import Scenario
from tandem_operator.simulator.timing import PAIR_SECONDS, TOKEN_SECONDS
from tandem_operator.simulator.worker import Book, Worker

# The router's rule under `split: auto`: see `_place_prompts`.
SHORT_TOKENS = 128
DETOUR_SECONDS = 0.01
STALLED_STREAMS = 8
TOKENS_PER_STREAM = 1024  # waiting prompt tokens that weigh as much as a stream


class Fleet:
    def __init__(self, scenario: Scenario, first: Mapping[Role, int], spill: bool = True) -> None:
        """Without `spill`, a prefill pool that is behind gets no help from decode workers."""
        self._scenario = scenario
        requests = scenario.requests
        self.book = Book(requests.at.tolist(), requests.prompt.tolist(), requests.output.tolist())
        self.workers: list[Worker] = []
        self.refused = 0
        self.retired_busy = 0.0
        self._held: list[int] = []  # requests that have no worker
        self._free_at: dict[Worker, float] = {}  # when a prefill worker will have computed its queue
        self._local_free_at = 0.0  # the same for the decode workers together
        self._short = SHORT_TOKENS if scenario.spec.router.split == "auto" else 0
        self._spill = spill and scenario.spec.router.split == "auto"
        self.resize(first, {}, -scenario.start_seconds)
        self._settle(0.0)

    @property
    def idle(self) -> bool:
        waits = self._held or self.book.handed
        return not waits and not any(worker.streams or worker.waiting for worker in self.workers)

    def pods(self, now: float) -> list[Pod]:
        """All that a policy gets to see."""
        pods = []
        for worker in self.workers:
            if worker.state == "starting":
                pods.append(Pod(worker.id, worker.role, worker.state))
            else:
                took = worker.ready_at - worker.asked_at
                pods.append(Pod(worker.id, worker.role, worker.state, worker.sample(now), took))
        values = {
            "busy": 0.0,
            "started": self.book.started,
            "refused": self.refused,
            "running": sum(len(worker.streams) + len(worker.fetched) for worker in self.workers),
            "waiting": len(self._held) + sum(len(worker.prompts) for worker in self.workers),
        }
        sample = Sample(now, {name: values[key] for key, name in (ROUTER_COUNTERS | ROUTER_GAUGES).items()})
        return [*pods, Pod("router", "router", "ready", sample)]

    def flip(self, flips: Sequence[Flip]) -> None:
        for flip in flips:
            next(worker for worker in self.workers if worker.id == flip.worker).role = flip.role

    def resize(self, replicas: Mapping[Role, int], drain_cost: Mapping[str, float], now: float) -> None:
        """Do what the real plan says. A worker that is stopped ends its streams first, and is paid for."""
        by_id = {worker.id: worker for worker in self.workers}
        observed = [
            plan.Worker(w.id, w.role, w.state, started=w.asked_at, drain_cost=drain_cost.get(w.id, 0.0))
            for w in self.workers
        ]
        for action in plan.plan([plan.Pool(role, count) for role, count in replicas.items()], observed):
            if isinstance(action, plan.Start):
                engine, ready_at = self._scenario.engines[action.role], now + self._scenario.start_seconds
                self.workers.append(Worker(action.id, action.role, engine, self.book, now, ready_at))
            elif isinstance(action, plan.Stop):
                by_id[action.id].state = "stopping"
        self._settle(now)

    def run(self, arrivals: list[int], now: float, until: float) -> None:
        """Place the requests that arrive from `now` to `until`, and run the workers for that time."""
        ready = [worker for worker in self.workers if worker.state == "ready"]
        generators = [worker for worker in ready if worker.role != "prefill"] or ready
        decoders = [worker for worker in generators if worker.role == "decode"]
        prefills = [worker for worker in ready if worker.role == "prefill"] if decoders else []
        router = self._scenario.spec.router
        arrivals, self._held = self._held + arrivals, []
        room = max(router.max_waiting * max(len(ready), 1) - sum([worker.waiting for worker in ready]), 0)
        # Within a tick, requests also leave the queue. So the bound only counts once it is reached.
        admitted = arrivals if room and ready else arrivals[:room]
        if not ready:
            self._held = [r for r in admitted if until - self.book.at[r] <= router.wait_in_cluster()]
            admitted = self._held
        elif admitted:
            local = self._place_prompts(admitted, prefills, decoders) if prefills else admitted
            self._place_streams(local, generators, fetched=False)
        self.refused += len(arrivals) - len(admitted)

        for worker in self.workers:
            if worker.role == "prefill":
                worker.advance(until)
        # A worker that was ready when it took a stream keeps it, whatever has become of it since.
        takers = generators or [worker for worker in self.workers if worker.state == "stopping"]
        if takers and (handed := self.book.handed):
            self._place_streams(sorted(handed, key=self.book.first.__getitem__), takers, fetched=True)
            handed.clear()
        for worker in self.workers:
            if worker.role != "prefill" or worker.fetched:
                worker.advance(until)
        self._settle(until)

    def _place_prompts(
        self, arrivals: list[int], prefills: list[Worker], decoders: list[Worker]
    ) -> list[int]:
        """Returns the requests whose prompts are left to the worker that generates.

        Those are the short ones, and those that would wait for longer than they stall that worker's streams.
        """
        at, lengths, split = self.book.at, self.book.prompt, self.book.split
        queues = []
        for index, worker in enumerate(prefills):
            # The estimate that is carried over knows the attention of long prompts; the count does not.
            counted = worker.clock + worker.waiting_tokens * TOKEN_SECONDS
            queues.append(
                (max(counted, self._free_at.get(worker, 0.0)) if worker.prompts else counted, index)
            )
        heapify(queues)
        # A router sees no wait for the two steps that are in flight. Of a short queue, they hold most.
        unseen = 2 * prefills[0].engine.step_tokens * TOKEN_SECONDS
        stalled = 1 + min(min(len(worker.streams) for worker in decoders), STALLED_STREAMS)
        local, local_free_at, spill = [], self._local_free_at, self._spill
        for request in arrivals:
            length, arrived = lengths[request], at[request]
            free_at, index = queues[0]
            worker, wait, compute = prefills[index], free_at - arrived, length * TOKEN_SECONDS
            behind = spill and wait > compute * stalled
            if behind:
                local_wait = max(local_free_at - arrived - unseen, 0.0)
                behind = max(wait / 4, wait - unseen) + DETOUR_SECONDS > local_wait + compute * stalled
            if behind or length < self._short:
                local.append(request)
                local_free_at = max(local_free_at, arrived) + compute / len(decoders)
            else:
                begins = free_at if free_at > arrived else arrived
                heapreplace(queues, (begins + length * (TOKEN_SECONDS + length / 2 * PAIR_SECONDS), index))
                worker.prompts.append(request)
                worker.waiting_tokens += length
                split[request] = True
        self._local_free_at = local_free_at
        self._free_at = {prefills[index]: free_at for free_at, index in queues}
        return local

    def _place_streams(self, requests: list[int], workers: list[Worker], fetched: bool) -> None:
        if not requests:
            return
        loads = [
            ((len(worker.streams) + worker.waiting) * TOKENS_PER_STREAM + worker.waiting_tokens, index)
            for index, worker in enumerate(workers)
        ]
        heapify(loads)
        for request in requests:
            load, index = loads[0]
            worker = workers[index]
            if fetched:
                worker.fetched.append(request)
            else:
                worker.prompts.append(request)
                worker.waiting_tokens += self.book.prompt[request]
                load += self.book.prompt[request]
            heapreplace(loads, (load + TOKENS_PER_STREAM, index))

    def _settle(self, now: float) -> None:
        for worker in tuple(self.workers):
            if worker.state == "starting" and worker.ready_at <= now:
                worker.state, worker.clock = "ready", now
            elif worker.state == "stopping" and not (worker.streams or worker.waiting or worker.clock > now):
                self.workers.remove(worker)
                self.retired_busy += worker.busy
