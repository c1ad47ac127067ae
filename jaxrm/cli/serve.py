"""`jaxrm serve`"""

import dataclasses
import importlib.util
import os
import sys

import tyro

from jaxrm.cli.arguments import ScoringOptions, parse_options
from jaxrm.errors import UserError
from jaxrm.inference.engine import InferenceEngine
from jaxrm.inference.options import Scoring
from jaxrm.parallel.signals import stop_requests
from jaxrm.server.config import ServerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ServerConfig, ScoringOptions):
    """Serve a model's scores: /score, OpenRLHF's /get_reward, vLLM's /classify and /pooling."""

    reference: tyro.conf.Suppress[None] = None


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, "jaxrm serve")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise UserError("The server needs an extra: pip install 'jaxrm[serve]'.")
    from jaxrm.server.run import Server

    key = options.api_key or os.environ.get("JAXRM_API_KEY", "")
    engine = InferenceEngine(options.model, **Scoring.among(options))
    server = Server(engine, dataclasses.replace(options, api_key=key))
    with stop_requests() as stop:  # uvicorn raises a signal again once it has finished.
        server.run()
    sys.exit(128 + stop.signal if stop.signal else 0)
