"""Engines that prefill and encode for each other, over loopback, and what may come between them."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from headrace.config.engine import EngineConfig
from headrace.config.transfer import SECRET, check_transfer
from headrace.engine.transfer import frames, peers
from headrace.engine.transfer.link import LENGTHS, Link, LinkError
from headrace.engine.transfer.messages import Assist, End, Question
from headrace.errors import StartupError
from headrace.protocol.request import Request
from tests.checkpoints import random_prompts, write_checkpoint
from tests.engine.transfer.test_host import FULL, SLIDING, wipe
from tests.matching import Reference, assert_matches, run, start_engine
from tests.models.adapter.tiny import Original, miniature, prompts, save
from tests.models.vision import tiny
from tests.models.vision.test_families import Pipeline, counting_encodings, prompts_for
from tests.serving.fixtures import serving, wait_for

PHRASE = "correct horse battery staple"
PAGE = 2 * 2 * 2 * 32 * 16 * 4  # bytes
_producers = []


@pytest.fixture(autouse=True, scope="module")
def secret():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SECRET, PHRASE)
        patch.setattr(frames, "FRAME_BYTES", 2 * PAGE)
        yield


@contextmanager
def producing(folder, **settings):
    """An engine that steps whenever a `consumer` does, and its address."""
    role = {"kv_role": "kv_producer", "kv_port": 0}
    engine = start_engine(folder, kv_transfer_config=role, **{"dtype": "float32"} | settings)
    _producers.append(engine)
    try:
        with engine.service.listener as listener:
            yield engine, address_of(listener)
            wait_for(lambda: engine.step() or (engine.idle and not engine.service._jobs))
    finally:
        _producers.remove(engine)
    assert engine.load.pages_in_use == 0


def address_of(listener):
    return "{}:{}".format(*listener.getsockname())


def consumer(folder, *addresses, timeout=60, **settings):
    role = {"kv_role": "kv_consumer", "prefill_peers": [*addresses], "min_tokens": 16}
    role["timeout"] = timeout
    engine = start_engine(folder, kv_transfer_config=role, **{"dtype": "float32"} | settings)
    own_step = engine.step

    def step():
        # On one thread, since a process's CPU kernels and their recorder serve only one.
        for other in _producers:
            assert not other.step()
        return own_step()

    engine.step = step
    return engine


@contextmanager
def relay(address, fault=None, after=0):
    """Passes one call on. `fault` befalls the answers `after` so many bytes. Notes it all."""
    crossed, sockets = bytearray(), []

    def pump(source, sink, fault):
        passed = 0
        with suppress(OSError):
            while data := bytearray(source.recv(1024)):
                crossed.extend(data)
                if fault and passed <= after < passed + len(data):
                    if fault == "stall":
                        return
                    if fault == "tear":
                        break
                    data[after - passed] ^= 1
                passed += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def join():
        host, port = address.split(":")
        sockets.extend([listener.accept()[0], socket.create_connection((host, int(port)))])
        threading.Thread(target=pump, args=(*sockets, None), daemon=True).start()
        pump(*sockets[::-1], fault)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=join, daemon=True).start()
        yield address_of(listener), crossed
    for each in sockets:
        each.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def reference(llama):
    return Reference(llama)


@pytest.fixture(scope="module")
def producer(llama):
    with producing(llama) as (_, address):
        yield address


def answer_of(engine, reference, seed):
    (answer,) = run(engine, random_prompts(150, seed=seed), 3, logprobs=2)
    assert_matches(answer, reference)
    assert engine.load.pages_in_use == 0
    return answer


def test_prefill_and_encoding_in_a_server_match_the_single_engine(tmp_path):
    reference = tiny.Seen(tmp_path, tiny.write_checkpoint(tmp_path, "qwen3_vl"))
    role, asked = json.dumps({"kv_role": "kv_producer", "kv_port": 0}), prompts_for("qwen3_vl")
    flags = ["--dtype", "float32", "--block-size", "4", "--max-num-batched-tokens", "18"]
    flags += ["--kv-cache-memory-bytes", str(4 << 20), "--kv-transfer-config", role]
    single = Pipeline(tmp_path).check(reference, asked)
    with serving(tmp_path, str(tmp_path), *flags) as server:
        address = re.search(r"Listening for peers on (\S+)", server.log)[1]
        for pools in (["encode_peers"], ["prefill_peers", "encode_peers"]):
            role = {"kv_role": "kv_consumer", "min_tokens": 1} | {p: [address] for p in pools}
            pipeline = Pipeline(tmp_path, kv_transfer_config=role)
            with counting_encodings() as encodings:
                answers = pipeline.check(reference, asked)
            traffic = pipeline.engine.load.traffic
            assert (encodings.call_count, traffic.failures) == (0, 0)
            assert traffic.encodings > 0 or "prefill_peers" in pools
            for answer, alone in zip(answers, single, strict=True):
                assert answer.tokens == alone.tokens
                if "prefill_peers" in pools:
                    assert answer.cached_tokens == (len(answer.prompt) - 1) // 4 * 4
        wait_for(lambda: server.metric("prefix_cache_queries_total") > 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["window", "qwen3_next"])
def test_windows_and_states_are_handed_over(tmp_path, kind, device):
    if kind == "window":
        write_checkpoint(
            tmp_path, "qwen2", num_hidden_layers=3, layer_types=[SLIDING, SLIDING, FULL],
            use_sliding_window=True, sliding_window=11,
        )  # fmt: skip
        reference, requests = Reference(tmp_path), random_prompts(200, 40)
    else:
        save(original := miniature(kind, max_position_embeddings=256), tmp_path)
        reference, requests = Original(type(original), tmp_path), prompts(100, 40)
    with producing(tmp_path, device=device) as (_, address):
        engine = consumer(tmp_path, address, device=device, max_num_batched_tokens=24)
        for _ in range(2):  # the second time, the producer has it all cached
            for answer in run(engine, requests, 3, logprobs=2):
                assert_matches(answer, reference)
                assert answer.cached_tokens == (len(answer.prompt) - 1) // 16 * 16
            wipe(engine)
    assert engine.load.traffic.failures == 0


def test_only_what_the_consumer_lacks_crosses_and_never_the_secret(llama, reference, producer):
    with relay(producer) as (address, crossed):
        engine, (prompt,) = consumer(llama, address), random_prompts(150)
        engine.scheduler._transfers, transfers = None, engine.scheduler._transfers
        run(engine, [prompt[:70]], 1)
        engine.scheduler._transfers = transfers
        for answer in run(engine, [prompt] * 3, 3, logprobs=2):
            assert_matches(answer, reference)
            assert answer.cached_tokens == 144
    assert engine.load.traffic.tokens == 80
    assert 5 * PAGE < len(crossed) < 6 * PAGE and PHRASE.encode() not in crossed


@pytest.mark.parametrize(
    ("fault", "after", "cached", "cause"),
    [
        ("tear", 5 * PAGE, 64, "it closed the connection"),
        ("flip", 3 * PAGE, 32, "fails authentication"),
        ("flip", 80, 0, "fails authentication"),
        ("stall", 0, 0, "it took over"),
    ],
)
def test_what_does_not_come_whole_is_computed(
    llama, reference, producer, caplog, fault, after, cached, cause
):
    with relay(producer, fault, after) as (address, _):
        engine = consumer(llama, address, timeout=0.2 if fault == "stall" else 60)
        assert answer_of(engine, reference, seed=after).cached_tokens == cached
    assert engine.load.traffic.failures == 1
    assert re.search(f"Prefill at {address} failed, so it is done here: .*{cause}", caplog.text)


@pytest.mark.parametrize("fault", [None, "forged", "turned away", "aborted"])
def test_a_large_fetch_crosses_on_several_links(
    llama, reference, producer, monkeypatch, caplog, fault
):
    links, receive, send = set(), frames.Frames.receive, Link.send
    together = threading.Barrier(1 if fault == "turned away" else 3, timeout=60)

    def meet(self, link, run):
        if link not in links:
            links.add(link)
            together.wait()
        if fault == "forged" and "assistant" in threading.current_thread().name:
            link._in.next(b"")
        if fault == "aborted":
            for errand in [*engine.scheduler._transfers._fetches]:
                errand.cancel()
        receive(self, link, run)

    def deal(link, message, payload=None):
        if fault == "turned away" and isinstance(message, Assist):
            link.cut("no room")
        send(link, message, payload)
        if payload and link not in dealt:  # so that no link takes all the frames
            dealt.add(link)
            with suppress(threading.BrokenBarrierError):
                dealers.wait()

    dealt, dealers = set(), threading.Barrier(together.parties, timeout=60)
    monkeypatch.setattr(peers, "BYTES_PER_LINK", 3 * PAGE)
    monkeypatch.setattr(frames.Frames, "receive", meet)
    monkeypatch.setattr(Link, "send", deal)
    engine = consumer(llama, producer)
    answer = answer_of(engine, reference, seed=1000 + len(fault or ""))
    dealers.abort()  # a link that was cut in mid-frame never came to it
    assert len(links) == together.parties
    assert engine.load.traffic.failures == (fault == "forged")
    assert ("fails authentication" in caplog.text) == (fault == "forged")
    if fault != "aborted":
        assert (answer.cached_tokens == 144) == (fault != "forged")


def test_a_dead_peer_is_left_alone_for_another(llama, reference, producer, monkeypatch):
    monkeypatch.setattr(peers, "REST_SECONDS", 3600)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        engine = consumer(llama, address_of(dead), producer)
        cached = []
        while len(cached) < 3 or 0 not in cached[:-3]:
            cached.append(answer_of(engine, reference, seed=10 + len(cached)).cached_tokens)
    assert sorted(cached) == [0] + [144] * (len(cached) - 1)
    assert engine.load.traffic.failures == 1


def test_an_abort_ends_the_wait_for_a_stalled_peer(llama, producer):
    with relay(producer, "stall", 3 * PAGE) as (address, crossed):
        engine = consumer(llama, address, timeout=3600)
        engine.add(Request(0, *random_prompts(150, seed=5), 3))
        wait_for(lambda: engine.step() or len(crossed) > 3 * PAGE)
        engine.abort(0)
        wait_for(lambda: engine.step() or engine.idle)
    assert (engine.load.pages_in_use, engine.load.traffic.failures) == (0, 0)


@pytest.mark.parametrize("difference", ["secret", "weights", "block_size", "cache layout"])
def test_a_peer_must_have_the_same(llama, producer, tmp_path, monkeypatch, caplog, difference):
    settings = {"block_size": {"block_size": 8}, "cache layout": {"kv_cache_dtype": "fp8"}}
    if difference == "secret":
        monkeypatch.setenv(SECRET, PHRASE + "s")
    if difference == "weights":
        for file in llama.iterdir():
            content = file.read_bytes()
            changed = content[:-256] + bytes(256) if file.suffix == ".safetensors" else content
            (tmp_path / file.name).write_bytes(changed)
    folder = tmp_path if difference == "weights" else llama
    engine = consumer(folder, producer, **settings.get(difference, {}))
    (answer,) = run(engine, random_prompts(150), 2)
    assert (answer.cached_tokens, answer.finish, engine.load.traffic.failures) == (0, "length", 1)
    assert re.search(f"done here: it (did not show the same|differs in) {difference}", caplog.text)


def test_a_prompt_that_the_producer_has_no_room_for_is_computed(llama, reference, caplog):
    with producing(llama, kv_cache_memory_bytes=4 * PAGE) as (_, address):
        engine = consumer(llama, address)
        assert answer_of(engine, reference, seed=0).cached_tokens == 0
        assert run(engine, random_prompts(40, seed=1), 1)[0].cached_tokens == 32
    assert "its max_model_len of 64 does not fit" in caplog.text


@pytest.mark.parametrize("sent", ["too long", "replayed", "foreign"])
def test_a_link_takes_only_fresh_and_bounded_messages_of_its_own(sent):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = Link(socket.create_connection(listener.getsockname()), Question)
        theirs = Link(listener.accept()[0], Question)
    with ours, theirs:
        (thread := threading.Thread(target=theirs.shake_hands, args=(b"x", False))).start()
        ours.shake_hands(b"x", True)
        thread.join()
        if sent == "too long":
            ours._write((lengths := LENGTHS.pack(2**40, 0)) + ours._out.next(lengths))
        else:
            ours.send(End())
        if sent == "replayed":
            ours._write(theirs._connection.recv(1024))
            theirs._in.next(b"")
        causes = {"too long": "too large", "replayed": "authentic", "foreign": "cannot be read"}
        with pytest.raises(LinkError, match=causes[sent]):
            theirs.receive()


def test_a_prefix_keeps_to_one_peer_until_that_is_far_busier():
    pool = peers.Pool([f"peer-{index}:1" for index in range(3)])
    assert len({pool.take(b"%d" % topic, 0) for topic in range(30)}) == 3
    taken = [pool.take(b"topic", 3000) for _ in range(3)]
    assert taken[0] is taken[1] is not taken[2]
    pool.give_back(taken[0], 6000)
    assert pool.take(b"topic", 0) is taken[0]
    taken[0].resting_until = time.monotonic() + 3600
    assert pool.take(b"topic", 0) is not taken[0]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"kv_connector": "NixlConnector"}, "no kv_transfer_config key named kv_connector"),
        ({"kv_port": 1}, "needs kv_role"),
        ({"kv_role": "producer"}, "kv_role is not valid"),
        ({"kv_role": "kv_consumer"}, "needs prefill_peers or encode_peers"),
        ({"kv_role": "kv_producer", "encode_peers": ["a:1"]}, "no use for encode_peers"),
        ({"kv_role": "kv_consumer", "kv_port": 1}, "no use for kv_port"),
        ({"kv_role": "kv_both", "prefill_peers": ["http://a:1"]}, "is not a host:port"),
        ({"kv_role": "kv_both", "prefill_peers": ["a:70000"]}, "is not a host:port"),
        ({"kv_role": "kv_producer"}, f"at least 16 characters in {SECRET}"),
    ],
)
def test_bad_settings_are_refused_by_name(monkeypatch, entries, words):
    monkeypatch.setenv(SECRET, "short")
    with pytest.raises(StartupError, match=words):
        check_transfer(EngineConfig(model="unread", kv_transfer_config=entries))


def test_a_split_model_has_no_encode_peers():
    role = {"kv_role": "kv_consumer", "encode_peers": ["a:1"]}
    with pytest.raises(StartupError, match="encode_peers does not work with tensor_parallel_size"):
        check_transfer(EngineConfig(model="", tensor_parallel_size=2, kv_transfer_config=role))


def test_what_depends_on_the_model_or_the_port_is_refused_too(llama, producer):
    for entries, words in [
        ({"kv_role": "kv_consumer", "encode_peers": [producer]}, "model with no images"),
        ({"kv_role": "kv_producer", "kv_port": int(producer.split(":")[1])}, "cannot listen on"),
    ]:
        with pytest.raises(StartupError, match=words):
            start_engine(llama, kv_transfer_config=entries)
