"""This module defines the Prometheus metrics that /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    """Holds one server's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests answered.", "route", "status")
        self.texts = self._counter("texts", "Texts scored.")
        self.text_tokens = self._counter("text_tokens", "Tokens in the texts scored.")
        self.computed_tokens = self._counter(
            "computed_tokens", "Tokens computed, with each shared prefix counted once."
        )
        self.slots = self._counter("slots", "Tokens computed, padding included.")
        descriptions = {
            "tokens_cut": "Tokens that truncation removed.",
            "responses_lost": "Responses that truncation removed entirely.",
            "steps_lost": "Steps that truncation removed entirely.",
            "control_tokens": "Control tokens that messages and responses spelt.",
        }
        self.metadata = {name: self._counter(name, text) for name, text in descriptions.items()}
        """A counter for each of these keys of a record's metadata."""
        self.records_cut = self._counter("records_cut", "Records that truncation shortened.")
        self.open_requests = self._gauge("open_requests", "Requests accepted and not answered.")
        self.open_bytes = self._gauge("open_bytes", "Bytes of open requests' bodies and tokens.")
        self.latency = Histogram(
            "jaxrm_request_seconds",
            "Seconds from a request's headers to its scores.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"jaxrm_{name}", description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"jaxrm_{name}", description, registry=self.registry)
