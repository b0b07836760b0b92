"""The four policies on one scenario, from the same first fleet. Each is run only when it is asked for."""

from functools import cached_property

from tandem_operator.simulator import oracle
from tandem_operator.simulator.policies import Forecast, Tandem, best_hpa
from tandem_operator.simulator.replay import Run, best, replay
from tandem_operator.simulator.scenario import Scenario


class Contest:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.first = oracle.first_fleet(scenario)

    @cached_property
    def tandem(self) -> Run:
        return replay(self.scenario, self.first, Tandem(self.scenario))

    @cached_property
    def hpa(self) -> Run:
        return best_hpa(self.scenario, self.first)

    @cached_property
    def forecast(self) -> Run:
        return replay(self.scenario, self.first, Forecast(self.scenario))

    @cached_property
    def oracle(self) -> Run:
        """Who knows the future could do as any other policy does, so none beats it on both counts."""
        return best([oracle.search(self.scenario, self.first), self.tandem, self.hpa, self.forecast])
