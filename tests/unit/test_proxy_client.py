import socket
import subprocess
import sys
import threading

import pytest

from proxy.errors import ApiError, DealerError
from proxy.tools.proxy_client import NotRunning, ProxyClient, find_proxy
from tests.support.dealer import free_port


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("listen: 0.0.0.0:9000\napi_keys: [first, second]\n")
    return path


def answering(answer):
    """A ProxyClient whose server sends these bytes once."""
    server = socket.create_server(("127.0.0.1", 0))

    def serve():
        with server, server.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(answer)

    threading.Thread(target=serve, daemon=True).start()
    return ProxyClient(f"http://127.0.0.1:{server.getsockname()[1]}")


def test_options_win_over_the_environment_and_that_over_the_file(config):
    assert find_proxy({}, None) == ProxyClient("http://127.0.0.1:8080")
    assert find_proxy({}, config) == ProxyClient("http://127.0.0.1:9000", "first")
    env = {"DEALER_LISTEN": "[::]:9001", "DEALER_API_KEYS": "a,b"}
    assert find_proxy(env, config) == find_proxy(env, None) == ProxyClient("http://[::1]:9001", "a")
    env |= {"DEALER_URL": "http://box:1", "DEALER_API_KEY": "c"}
    assert find_proxy(env, config) == ProxyClient("http://box:1", "c")
    assert find_proxy(env, config, "http://box:2", "d") == ProxyClient("http://box:2", "d")


def test_an_admin_key_is_preferred_to_a_guests(config):
    guest = "api_keys:\n  - {name: guest, key: g, role: use}\n"
    config.write_text(guest)
    assert find_proxy({}, config).key == "g"
    config.write_text(guest + '  - {name: me, key: "${MINE}"}\n  - plain\n')
    assert find_proxy({"MINE": "m"}, config).key == "m"
    assert find_proxy({"DEALER_API_KEYS": '[{"key": "g", "role": "use"}, "p"]'}, None).key == "p"


def test_the_files_key_goes_to_its_own_address_only(config):
    assert find_proxy({}, config, "localhost:9000").key == "first"
    assert find_proxy({}, config, "localhost:9001").key is None
    assert find_proxy({}, config, "box:9000").key is None


@pytest.mark.parametrize("url", ["box:1", "http://box:1/", "http://box:1/v1", " box:1/ui "])
def test_an_address_as_people_paste_it(url):
    assert find_proxy({}, None, url).url == "http://box:1"


@pytest.mark.parametrize("url", ["9000", ":9000", "9000/v1"])
def test_a_lone_port_is_on_this_machine(url):
    assert find_proxy({}, None, url).url == "http://127.0.0.1:9000"


def test_the_address_is_read_without_the_slow_imports(config):
    code = (
        "import pathlib, sys; from proxy.cli import connect, control, logs, requests, status;"
        "print(connect.find_proxy({}, pathlib.Path(sys.argv[1])).key,"
        "sys.modules.keys() & {'pydantic', 'aiohttp'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, config]) == b"first set()\n"


@pytest.mark.parametrize("keys", ['["hunter2"', '["hunter2", 5]', '["hunter2", ""]'])
def test_malformed_keys_are_refused_without_repeating_them(keys):
    with pytest.raises(DealerError, match=r"^listen or api_keys is malformed; see [^;]*check`$"):
        find_proxy({"DEALER_API_KEYS": keys}, None)


@pytest.mark.parametrize("url", ["ftp://box", "box:port", "http://", "http://me:hunter2@box"])
def test_a_bad_address_is_refused_without_repeating_it(url):
    with pytest.raises(DealerError, match="write the proxy's URL like") as caught:
        find_proxy({}, None, url)
    assert "hunter2" not in str(caught.value)


def test_mistakes_elsewhere_in_the_file_do_not_hide_the_proxy(config):
    text = "listen: 9000\r\napi_keys: ${MY_KEY}\r\nmodles:\r\n  a:\r\n    url: ${NOT_SET}\r\n"
    config.write_text(text, "utf-8-sig")
    assert find_proxy({"MY_KEY": "007"}, config) == ProxyClient("http://127.0.0.1:9000", "007")


def test_an_unreadable_file_matters_only_without_a_url(config):
    config.write_text("listen: [")
    with pytest.raises(DealerError, match=r"malformed.*use --url"):
        find_proxy({}, config)
    assert find_proxy({}, config, "box:1") == ProxyClient("http://box:1")


def test_nothing_listening_is_told_from_other_failures():
    with pytest.raises(NotRunning):
        ProxyClient(f"http://127.0.0.1:{free_port()}").call("/")
    for answer, message in [
        (b"SSH-2.0\r\n", "does not answer like a llama-dealer"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "does not answer like a llama-dealer"),
        (b"HTTP/1.0 502 Bad\r\n\r\n<html>", "answered 502"),
        (b"HTTP/1.0 404 No\r\nServer: llama.cpp\r\n\r\n{}", "is a llama-server"),
    ]:
        with pytest.raises(DealerError, match=message) as caught:
            answering(answer).call("/")
        assert not isinstance(caught.value, NotRunning | ApiError)


def test_a_stream_that_breaks_off_does_not_look_complete():
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = b"2\r\n[1\r\n3\r\n]\n\n\r\n"
    assert list(answering(head + chunks + b"0\r\n\r\n").stream("/")) == [[1]]
    lines = answering(head + chunks).stream("/")
    assert next(lines) == [1]
    with pytest.raises(DealerError, match="lost the connection"):
        next(lines)
