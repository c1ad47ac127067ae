"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Monitor:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests answered.", "route", "status")
        self.texts = self._counter("texts", "Texts scored.")
        self.text_tokens = self._counter("text_tokens", "Tokens in the texts scored.")
        self.computed_tokens = self._counter("computed_tokens", "The same, once merged in trees.")
        self.slots = self._counter("slots", "Token slots computed, padding included.")
        self.metadata = {
            "tokens_cut": self._counter("tokens_cut", "Tokens that truncation took."),
            "responses_lost": self._counter("responses_lost", "Responses that it took whole."),
            "steps_lost": self._counter("steps_lost", "Steps that it took whole."),
            "control_tokens": self._counter("control_tokens", "Spelt in messages and responses."),
        }
        self.records_cut = self._counter("records_cut", "Records that lost tokens.")
        self.open_requests = self._gauge("open_requests", "Requests accepted and not answered.")
        self.open_bytes = self._gauge("open_bytes", "What those hold, in bodies and tokens.")
        self.seconds = Histogram(
            "jaxrm_request_seconds",
            "From a request's headers to its scores.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"jaxrm_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"jaxrm_{name}", meaning, registry=self.registry)
