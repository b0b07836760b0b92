"""Run the Kubernetes operator."""

import argparse
import logging
from urllib.parse import urlsplit

from tandem.config.errors import SetupError
from tandem_operator.kubernetes.pods import Images


def _url(text: str) -> str:
    parts = urlsplit(text)
    if text and not (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://prometheus.monitoring:9090")
    return text.rstrip("/")


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(prog="tandem operator", description=__doc__)
    flags.add_argument("--router-image", required=True, help="The image of router pods.")
    flags.add_argument("--worker-image", required=True, help="The image of worker pods.")
    flags.add_argument(
        "--lease-namespace",
        default="tandem-system",
        help="Where replicas keep the Lease that picks the active one, and the Secret from which worker "
        "keys are derived. Default: tandem-system.",
    )
    flags.add_argument("--namespace", help="Serve this namespace only. Default: all.")
    flags.add_argument(
        "--prometheus-url",
        type=_url,
        help="A Prometheus from which the autoscaler reads. Default: it reads the pods themselves.",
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
    logging.getLogger("kopf").setLevel(logging.WARNING)  # or it writes a line for each event
    images = Images(args.router_image, args.worker_image)
    controller.run(images, args.namespace, args.lease_namespace, args.prometheus_url, args.health_port)
    return 0
