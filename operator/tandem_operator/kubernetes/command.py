"""Run the Kubernetes operator."""

import argparse
import logging

from tandem.config.errors import SetupError
from tandem_operator.kubernetes.pods import Images


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(prog="tandem operator", description=__doc__)
    flags.add_argument("--router-image", required=True, help="The image of router pods.")
    flags.add_argument("--worker-image", required=True, help="The image of worker pods.")
    flags.add_argument(
        "--lease-namespace",
        default="tandem-system",
        help="Where replicas keep the Lease that picks the active one. Default: tandem-system.",
    )
    flags.add_argument("--health-port", type=int, help="Answer `GET /live` on this port. Default: none.")
    return flags


def main(argv: list[str]) -> int:
    args = parser().parse_args(argv)
    try:
        from tandem_operator.kubernetes import controller
    except ModuleNotFoundError as error:
        raise SetupError(
            f"the operator needs {error.name}: install Tandem with its `operator` extra"
        ) from None

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("kopf", "aiohttp.access"):  # a line for each event, and for each probe
        logging.getLogger(chatty).setLevel(logging.WARNING)
    controller.run(Images(args.router_image, args.worker_image), args.lease_namespace, args.health_port)
    return 0
