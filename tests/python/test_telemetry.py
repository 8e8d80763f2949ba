"""Logs and traces, with a real OTLP receiver."""

import collections
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import raw
from opwire.v1 import opwire_pb2 as pb
from support import wait_until

TRACE, PARENT = "0123456789abcdef" * 2, "fedcba9876543210"


@pytest.fixture
def service_names():
    """Those of the spans that `collector` has received."""
    return set()


@pytest.fixture
def collector(service_names):
    """Its endpoint, and the spans that it has received."""
    spans = []

    def export(request, _context):
        for resource in request.resource_spans:
            attributes = {field.key: field.value for field in resource.resource.attributes}
            service_names.add(attributes["service.name"].string_value)
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return b""

    handler = grpc.unary_unary_rpc_method_handler(export, ExportTraceServiceRequest.FromString)
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers = [grpc.method_handlers_generic_handler(service, {"Export": handler})]
    receiver = grpc.server(ThreadPoolExecutor(1), handlers)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    yield f"http://127.0.0.1:{port}", spans
    receiver.stop(None)


def test_the_log_is_json_and_has_the_ids_that_clients_see(start_server, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_server("--log-requests", log=log)
    with raw.connect(server) as channel:
        good = raw.execute(channel).request_id
        with raw.refused("INVALID_ARGUMENT") as caught:
            raw.execute(channel, pb.ExecuteRequest(op='x"}\n{"level":"forged'))
        bad = dict(caught.value.trailing_metadata())["x-request-id"]
        session = raw.Session(channel)
        in_session = f"{session.welcome.session_id}-{session.put().request}"
    server.stop()

    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {line["level"] for line in lines} == {"INFO", "WARNING"}
    requests = {line["request_id"]: (line["op"], line["code"]) for line in lines if "op" in line}
    assert requests == {
        good: ("relu", "OK"),
        bad: ("unknown", "INVALID_ARGUMENT"),
        in_session: ("put", "OK"),
    }


def test_failures_cannot_fill_the_log(start_server, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_server(log=log)
    with raw.connect(server) as channel:
        session = raw.Session(channel)
        for _ in range(3):
            for _ in range(250):
                session.send()
            assert all(next(session.events).reply.code for _ in range(250))
    server.stop()
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    line_counts = collections.Counter(line["time"][:19] for line in lines if "code" in line)
    # A second of the log's clock overlaps two of the limit's.
    assert 0 < max(line_counts.values()) <= 200


def test_spans_continue_the_callers_trace(collector, start_server):
    endpoint, spans = collector
    server = start_server("--otlp-endpoint", endpoint, "--trace-ratio", "0")
    with raw.connect(server) as channel:
        raw.execute(channel, metadata=[("traceparent", "not a trace")])
        raw.execute(channel, metadata=[("traceparent", f"00-{TRACE}-{PARENT}-00")])
        sampled = f"00-{TRACE}-{PARENT}-01"
        metadata = [("traceparent", sampled), ("tracestate", "vendor=a,other=b")]
        request_id = raw.execute(channel, metadata=metadata).request_id
        raw.Session(channel).put(traceparent=sampled)
    wait_until(lambda: len(spans) >= 12)
    server.stop()

    assert len(spans) == 12
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    roots = {span.name: span for span in spans if span.parent_span_id.hex() == PARENT}
    assert roots.keys() == {"relu", "put"}
    assert (roots["relu"].trace_state, roots["put"].trace_state) == ("vendor=a,other=b", "")
    assert request_id in [field.value.string_value for field in roots["relu"].attributes]
    for root in roots.values():
        phases = [span for span in spans if span.parent_span_id == root.span_id]
        assert [span.name for span in phases] == ["plan", "receive", "queue", "compute", "send"]
        assert root.start_time_unix_nano <= phases[0].start_time_unix_nano
        assert phases[-1].end_time_unix_nano <= root.end_time_unix_nano


@pytest.fixture
def trace_calls(collector, start_server):
    """Makes three calls, and returns the names of those that were traced.

    "{collector}" in a flag or a variable stands for the collector's endpoint.
    """
    endpoint, spans = collector
    call_metadata = {
        "root": [],
        "sampled": [("traceparent", f"00-{TRACE}-{PARENT}-01")],
        "unsampled": [("traceparent", f"00-{TRACE}-{PARENT}-00")],
    }

    def trace(variables, *flags):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("OTEL_") and not name.lower().endswith("_proxy")
        } | {name: value.format(collector=endpoint) for name, value in variables.items()}
        flags = [flag.format(collector=endpoint) for flag in flags]
        server = start_server("--no-gpu", *flags, environment=environment)
        with raw.connect(server) as channel:
            request_ids = {
                name: raw.execute(channel, metadata=metadata).request_id
                for name, metadata in call_metadata.items()
            }
        server.stop()  # Exports what is buffered.
        values = {field.value.string_value for span in spans for field in span.attributes}
        return {name for name, request_id in request_ids.items() if request_id in values}

    return trace


@pytest.fixture
def closed_endpoint():
    """A loopback port that refuses connections."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{placeholder.getsockname()[1]}"


@pytest.mark.parametrize(
    ("sampler", "argument", "expected"),
    [
        ("", "", {"root", "sampled"}),
        ("always_on", "", {"root", "sampled", "unsampled"}),
        ("ALWAYS_OFF", "", set()),
        ("traceidratio", "0", set()),
        ("traceidratio", "", {"root", "sampled", "unsampled"}),
        ("parentbased_always_on", "0", {"root", "sampled"}),
        ("parentbased_always_off", "", {"sampled"}),
        ("parentbased_traceidratio", "0", {"sampled"}),
        ("parentbased_traceidratio", "-1", {"root", "sampled"}),
        ("xray", "", {"root", "sampled"}),
    ],
)
def test_the_sampler_variables(trace_calls, sampler, argument, expected):
    variables = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}
    assert trace_calls(variables, "--otlp-endpoint", "{collector}") == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"opwire"}),
        ({"OTEL_SERVICE_NAME": "gpu-pool"}, {"gpu-pool"}),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=vision,service.name=gpu-pool"}, {"gpu-pool"}),
        ({"OTEL_SDK_DISABLED": "false", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, {"opwire"}),
        ({"OTEL_SDK_DISABLED": "TRUE"}, set()),
        ({"OTEL_TRACES_EXPORTER": "none"}, set()),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, set()),
    ],
)
def test_the_environment_alone_configures_tracing(trace_calls, service_names, variables, expected):
    trace_calls({"OTEL_EXPORTER_OTLP_ENDPOINT": "{collector}", **variables})
    assert service_names == expected


def test_the_traces_endpoint_overrides_the_general_one(trace_calls, closed_endpoint):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": closed_endpoint,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "{collector}",
    }
    assert trace_calls(variables) == {"root", "sampled"}


def test_flags_override_the_environment(trace_calls, closed_endpoint):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": closed_endpoint, "OTEL_TRACES_SAMPLER": "always_on"}
    flags = ("--otlp-endpoint", "{collector}", "--trace-ratio", "0")
    assert trace_calls(variables, *flags) == {"sampled"}


def test_a_disabled_sdk_exports_nothing(trace_calls):
    assert trace_calls({"OTEL_SDK_DISABLED": "true"}, "--otlp-endpoint", "{collector}") == set()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_loopback_collector_bypasses_the_proxy(trace_calls, collector, closed_endpoint, host):
    endpoint = collector[0].replace("127.0.0.1", host)
    traced = trace_calls({"http_proxy": closed_endpoint}, "--otlp-endpoint", endpoint)
    assert traced == {"root", "sampled"}
