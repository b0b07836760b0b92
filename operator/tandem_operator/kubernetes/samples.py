"""The metrics of pods, from Prometheus or from the pods themselves.

Invariant: a sample is one scrape of one pod, under the time of that scrape. Nothing here waits for long, and
a pod that does not answer costs only its own sample.
"""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

import aiohttp

from tandem_operator.autoscaler import METRICS, Sample, parse_sample, sample_of

TIMEOUT_S = 3.0
FRESH_S = 20  # where Prometheus has nothing newer, the pod is asked
MOST_BYTES = 16 << 20


class Unreadable(Exception):
    pass


async def from_pod(session: aiohttp.ClientSession, url: str) -> Sample | None:
    try:
        body = await fetch(session, f"{url}/metrics")
    except Unreadable:
        return None
    return parse_sample(body.decode(errors="replace"), time.time())


async def from_prometheus(
    session: aiohttp.ClientSession, url: str, namespace: str, born: Mapping[str, float]
) -> dict[str, Sample]:
    """The latest scrape of each pod that has one. `born`: when each was made, as names are used again."""
    names, pods = "|".join(sorted(METRICS)), "|".join(map(re.escape, born))
    query = f"{{__name__=~{json.dumps(names)},namespace={json.dumps(namespace)},pod=~{json.dumps(pods)}}}"
    body = await fetch(session, f"{url}/api/v1/query", form={"query": f"{query}[{FRESH_S}s]"})
    # Two jobs may scrape one pod. Adding them up would double its load.
    scrapes: dict[tuple[float, str, str], list[tuple[str, Any, float]]] = {}
    try:
        for series in json.loads(body)["data"]["result"]:
            labels, (at, value) = series["metric"], series["values"][-1]
            scrape = scrapes.setdefault((float(at), labels["pod"], labels.get("job", "")), [])
            scrape.append((labels["__name__"], labels, float(value)))
        return {
            pod: sample_of(scrapes[at, pod, job], at) for at, pod, job in sorted(scrapes) if at > born[pod]
        }
    except (ValueError, LookupError, TypeError):
        raise Unreadable("its answer is not that of Prometheus") from None


async def fetch(
    session: aiohttp.ClientSession, url: str, form: Mapping[str, str] | None = None, authorization: str = ""
) -> bytes:
    headers = {"Authorization": authorization} if authorization else {}
    timeout, body = aiohttp.ClientTimeout(total=TIMEOUT_S), bytearray()
    try:
        async with session.request(
            "POST" if form else "GET", url, data=form, headers=headers, timeout=timeout, allow_redirects=False
        ) as response:
            if response.status != 200:
                raise Unreadable(f"it answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise Unreadable(f"its answer is over {MOST_BYTES >> 20} MiB")
    except TimeoutError:
        raise Unreadable(f"it did not answer within {TIMEOUT_S:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise Unreadable(str(error) or type(error).__name__) from None
    return bytes(body)
