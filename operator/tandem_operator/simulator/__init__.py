"""Replays a trace against a policy, on simulated workers that the real plan starts and stops.

`timing` is what a step costs, `worker` runs steps, `fleet` places requests, and `replay` lets a policy size
the fleet. `policies` and `oracle` are the policies, and `report` and `command` are `tandem simulate`.
"""
