"""TLS, client certificates and tokens, as the server enforces them."""

import os
import re
import shutil
import subprocess
import time

import grpc
import pytest

import raw
from certificates import authority
from support import wait_until

ONE, TWO, THREE = map(raw.make_token, ("s3cret-one", "S3cret-two", "s3cret-three"))


def start_fails(*flags, **environment):
    command = [os.environ["OPWIRE_SERVER"], "--metrics-listen", "127.0.0.1:0", *flags]
    ended = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=20
    )
    assert ended.returncode > 0
    return ended.stderr


def trusting(issuer, own=None):
    pair = (own.key.read_bytes(), own.cert.read_bytes()) if own else ()
    return grpc.ssl_channel_credentials(issuer.cert.read_bytes(), *pair)


def outcome(server, credentials=None, token=None):
    with raw.connect(server, credentials) as channel:
        return raw.code_of(lambda: raw.execute(channel, metadata=token and raw.bearer(token)))


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(f"\ufeff# teams\r\nvision  {ONE}\r\n\r\n{TWO} \r\n".encode())
    return path


@pytest.fixture
def tls(tmp_path):
    issuer = authority(tmp_path)
    own = issuer.issue("server")
    return issuer, own, ["--tls-cert", own.cert, "--tls-key", own.key]


def test_every_call_needs_a_token_and_none_is_logged(start_server, tokens, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_server("--token-file", tokens, "--log-requests", log=log)
    assert [outcome(server, token=token) for token in (ONE, TWO)] == ["OK"] * 2
    for wrong in (None, ONE[:-1], TWO.lower(), "vision", f"vision  {ONE}"):
        assert outcome(server, token=wrong) == "UNAUTHENTICATED"
    with raw.connect(server) as channel:
        raw.execute(channel, metadata=[("authorization", f"bearer  {ONE}")])
        with raw.refused("UNAUTHENTICATED", "Bearer"):
            raw.Session(channel)
        with raw.refused("UNAUTHENTICATED"):
            channel.unary_unary("/opwire.v1.Opwire/Describe")(b"")
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # SERVING
    wait_until(lambda: server.metric("opwire_client_requests_total", client="vision") == 2)
    assert server.metric("opwire_client_requests_total", client="other") == 1
    assert server.metric("opwire_refused_calls_total", code="UNAUTHENTICATED") == 7
    assert "3cret" not in (tmp_path / "log").read_text() + server.metrics()


def test_tokens_rotate_and_a_revoked_one_loses_its_sessions(start_server, tokens):
    server = start_server("--token-file", tokens)
    with raw.connect(server) as channel:
        revoked = raw.Session(channel, raw.bearer(ONE))
        kept = raw.Session(channel, raw.bearer(TWO))
        assert revoked.put().code == 0
        assert server.metric("opwire_client_resident_bytes", client="vision") > 0

        tokens.write_text(f"{TWO}\nvision {THREE}\n")
        with raw.refused("UNAUTHENTICATED", "revoked"):
            next(revoked.events)
        assert server.metric("opwire_memory_bytes", use="resident") == 0
        assert outcome(server, token=ONE) == "UNAUTHENTICATED"
        assert outcome(server, token=THREE) == "OK"
        assert kept.put().code == 0


@pytest.mark.parametrize(
    ("line", "invalid_line_count"),
    [
        ("vision ", 1),
        ("vision REVOKED", 1),
        (f"vision {ONE[:-1]}", 1),
        (f"vision # {ONE}", 1),
        (f"#vision {ONE}", 0),
        (f"//vision {ONE}", 0),
        (f" ;{ONE}", 0),
        (f"-vision {ONE}", 1),
        (f"old vision {ONE}", 1),
        (f"{'v' * 32} {ONE}", 1),
        (f"jos\udce9 {ONE}", 1),  # Latin-1
        (f"vision {TWO}", 1),
    ],
)
def test_an_edited_line_grants_nothing(start_server, tokens, tmp_path, line, invalid_line_count):
    with (tmp_path / "log").open("w") as log:
        server = start_server("--token-file", tokens, log=log)
    tokens.write_text(f"{TWO}\n{line}\n{THREE}\n", encoding="utf-8", errors="surrogateescape")
    wait_until(lambda: outcome(server, token=THREE) == "OK")
    for token in (ONE, ONE[:-1], "vision", "REVOKED", f";{ONE}", "v" * 32):
        assert outcome(server, token=token) == "UNAUTHENTICATED"
    assert outcome(server, token=TWO) == "OK"
    wait_until(lambda: server.metric("opwire_token_file_invalid_lines") == invalid_line_count)
    log_text = (tmp_path / "log").read_text()
    assert log_text.count("line 2 ") == invalid_line_count
    assert "3cret" not in log_text


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_token_files_as_editors_save_them(start_server, tokens, line_end):
    lines = [f"josé\t{ONE}  # until May", f"{TWO} #", f"\ufeff{'é' * 31} {THREE}"]
    tokens.write_bytes(line_end.join(lines).encode())
    server = start_server("--token-file", tokens)
    assert [outcome(server, token=token) for token in (ONE, TWO, THREE)] == ["OK"] * 3
    wait_until(lambda: server.metric("opwire_client_requests_total", client="josé") == 1)
    assert server.metric("opwire_token_file_invalid_lines") == 0


def test_tensors_survive_a_rewrite_but_not_a_deletion(start_server, tokens):
    server = start_server("--token-file", tokens)
    content = tokens.read_bytes()
    with raw.connect(server) as channel:
        session = raw.Session(channel, raw.bearer(ONE))
        resident = session.put().outputs[0].resident
        tokens.write_text("")
        wait_until(lambda: outcome(server, token=ONE) == "UNAUTHENTICATED")
        time.sleep(1.5)
        tokens.write_bytes(content)
        wait_until(lambda: outcome(server, token=ONE) == "OK")
        assert session.ask(fetch={"tensors": [resident]}).code == 0

        tokens.unlink()
        with raw.refused("UNAUTHENTICATED", "revoked"):
            next(session.events)
        assert server.metric("opwire_token_file_invalid_lines") == 1


def test_a_token_file_without_a_valid_token_stops_the_start(tokens, tmp_path):
    for content, cause in [
        (b"# nobody\n", "empty"),
        (b"\r\nvision s3cret\r\n", "line 2 has no token of at least 32"),
        (f"{ONE}\r\n".encode("utf-16"), "UTF-16"),
        (f"{ONE}\r\n".encode("utf-16-be"), "UTF-16"),
    ]:
        tokens.write_bytes(content)
        assert cause in start_fails("--token-file", tokens)
    assert "cannot read" in start_fails("--token-file", tmp_path / "absent")


def test_certificates_rotate_under_an_open_session(start_server, tls, tmp_path):
    old, own, flags = tls
    server = start_server(*flags)
    new = authority(tmp_path, "successor")
    assert outcome(server) == outcome(server, trusting(new)) == "UNAVAILABLE"
    with raw.connect(server, trusting(old)) as channel:
        session = raw.Session(channel)
        renewed = new.issue("server")
        shutil.copy(renewed.key, own.key)
        shutil.copy(renewed.cert, own.cert)
        wait_until(lambda: outcome(server, trusting(new)) == "OK")
        assert outcome(server, trusting(old)) == "UNAVAILABLE"
        assert session.put().code == 0


def test_client_certificates_are_checked_and_name_their_client(start_server, tls, tmp_path):
    issuer, _, flags = tls
    server = start_server(*flags, "--tls-client-ca", issuer.cert, "--certificate-names", "a,speech")
    stranger = authority(tmp_path, "stranger").issue("speech")
    assert outcome(server, trusting(issuer)) == "UNAVAILABLE"
    assert outcome(server, trusting(issuer, stranger)) == "UNAVAILABLE"
    assert outcome(server, trusting(issuer, issuer.issue("speech"))) == "OK"
    assert outcome(server, trusting(issuer, issuer.issue("unlisted"))) == "OK"
    wait_until(lambda: server.metric("opwire_client_requests_total") == 2)
    assert server.metric("opwire_client_requests_total", client="speech") == 1
    assert "unlisted" not in server.metrics()


def test_bad_certificate_files_stop_the_start(tls, tmp_path):
    issuer, own, _ = tls
    listen = ["--listen", "127.0.0.1:0", "--tls-cert", own.cert, "--tls-key"]
    assert "absent" in start_fails(*listen, tmp_path / "absent")
    assert "--tls-key" in start_fails(*listen, own.cert)
    assert "--tls-key" in start_fails(*listen, issuer.key)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_encryption_and_authentication(address, tls, tokens):
    for flags in ([], tls[2], ["--token-file", tokens]):
        assert "--insecure" in start_fails("--listen", address, *flags)
    assert "--insecure" in start_fails(OPWIRE_LISTEN=address, OPWIRE_INSECURE="false")


def test_every_flag_has_a_variable(start_server, tokens):
    usage = subprocess.check_output([os.environ["OPWIRE_SERVER"], "--help"], text=True)
    flags = set(re.findall(r"^ +--([a-z-]+)(?:  | [A-Z(])", usage, re.MULTILINE)) - {"version"}
    assert len(flags) > 20
    assert all(f"OPWIRE_{flag.upper().replace('-', '_')}" in usage for flag in flags)
    server = start_server(environment=os.environ | {"OPWIRE_TOKEN_FILE": str(tokens)})
    assert outcome(server) == "UNAUTHENTICATED"


def test_openmp_binding_does_not_confine_the_server(start_server):
    binding = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
    server = start_server(environment=os.environ | binding)
    assert outcome(server) == "OK"
    for thread_id in os.listdir(f"/proc/{server.process.pid}/task"):
        assert os.sched_getaffinity(int(thread_id)) == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OPWIRE_MEMORY_LIMIT", "lots"), ("OPWIRE_THREADS", "0"), ("OPWIRE_LISTEN", "50051")],
)
def test_a_bad_variable_is_an_error(variable, value):
    flag = variable.removeprefix("OPWIRE_").lower().replace("_", "-")
    assert flag in start_fails(**{"OPWIRE_LISTEN": "127.0.0.1:0", variable: value})
