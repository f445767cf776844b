"""What `headrace bench` itself costs, against a stand-in server that sends a token a chunk.

Exits with 1 if one core of the generator could not take twice the target's tokens a second.
"""

import asyncio
import multiprocessing
import socket
import sys
import time

import uvloop
from aiohttp import web

from headrace.bench.online import bench_server
from headrace.bench.report import Report
from headrace.bench.workload import Workload

TARGET, SECONDS, STEP_SECONDS, OUTPUT_LEN = 20_000, 5, 0.005, 128
HEAD = b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion",'
BODY = b'"created":1700000000,"model":"any","choices":[{"index":0,"text":" mill","logprobs":null,'
TOKEN = HEAD + BODY + b'"finish_reason":null}]}\n\n'
LAST = HEAD + BODY + b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n'


async def complete(request: web.Request) -> web.StreamResponse:
    length = (await request.json())["max_tokens"]
    response = web.StreamResponse()
    await response.prepare(request)
    for event in [TOKEN] * (length - 1) + [LAST]:
        await asyncio.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS + 0.001)
        await response.write(event)
    return response


def serve(listener: socket.socket) -> None:
    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    web.run_app(app, sock=listener, print=None, access_log=None, loop=uvloop.new_event_loop())


def main() -> int:
    rate = TARGET / OUTPUT_LEN
    workload = Workload(
        num_prompts=round(rate * SECONDS), input_len=512, output_len=OUTPUT_LEN, request_rate=rate
    )
    reports: list[Report] = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        url, before = f"http://127.0.0.1:{listener.getsockname()[1]}", time.process_time()
        bench_server([workload], reports.append, url, model="any")
        ceiling = reports[0].output_tokens / (time.process_time() - before)
    print(f"{reports[0].table()}\n\nOne core would take {ceiling:,.0f} tokens a second.")
    return int(ceiling < 2 * TARGET or reports[0].failed > 0)


if __name__ == "__main__":
    sys.exit(main())
