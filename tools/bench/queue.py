"""Puts, then steps, from one client to a server process on loopback. Bare Flight checks nothing and keeps no state."""

import math
import multiprocessing
import os
import shutil
import statistics
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from pyarrow import flight

from datastream import Samples, wire
from tools.bench.workloads import WORKLOADS

# For each workload: the samples in a put and in a step, and the count of puts.
SHAPES = {"chat": (256, 100), "rollout": (64, 25)}
GROWTH = 10


class BareServer(flight.FlightServerBase):
    """Keeps each table in memory or, given a folder, in one synced file."""

    def __init__(self, folder):
        super().__init__("grpc://127.0.0.1:0")
        self.url, self._folder, self._tables = f"grpc://127.0.0.1:{self.port}", folder, {}

    def do_put(self, context, descriptor, reader, writer):
        name, table = descriptor.command.decode(), reader.read_all()
        if self._folder is None:
            self._tables[name] = table
            return
        with (self._folder / name).open("wb") as file:
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table)
            file.flush()
            os.fsync(file.fileno())

    def do_get(self, context, ticket):
        name = ticket.ticket.decode()
        if self._folder is None:
            return flight.RecordBatchStream(self._tables.pop(name))
        return flight.RecordBatchStream(pa.ipc.open_stream(pa.memory_map(str(self._folder / name))))


@contextmanager
def bare_calls(url, samples):
    def put(number):
        writer, _ = client.do_put(flight.FlightDescriptor.for_command(str(number)), samples.schema)
        with writer:
            writer.write_table(samples.table)

    with flight.connect(url) as client:
        yield put, lambda number: client.do_get(flight.Ticket(str(number))).read_all()


@contextmanager
def queue_calls(url, samples):
    def get(number):
        return client.step(number, batch_size=len(samples), policy_version=0).table

    with wire.Client(url) as client:
        yield lambda _: client.put(samples), get


CONTENDERS = {
    "bare Flight, in memory": (lambda _: BareServer(None), bare_calls),
    "bare Flight, synced files": (BareServer, bare_calls),
    "datastream, no dataset": (lambda folder: wire.Server(folder, max_waiting=2**40, dataset=False), queue_calls),
    "datastream": (lambda folder: wire.Server(folder, max_waiting=2**40), queue_calls),
}


def serve(contender, folder, pipe):
    start = time.perf_counter()
    with CONTENDERS[contender][0](folder) as server:
        pipe.send((server.url, time.perf_counter() - start))
        peak = 0
        while not pipe.poll(0.02):
            peak = max(peak, int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]))
    pipe.send(peak)


@contextmanager
def server_process(contender, folder, figures):
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(contender, folder, theirs), daemon=True)
    process.start()
    theirs.close()
    (url, figures["start"]), figures["pid"] = ours.recv(), process.pid
    yield url
    ours.send("stop")
    figures["peak"] = ours.recv()
    process.join()


def measure(contender, folder, samples, puts):
    folder.mkdir()
    figures, again = {}, {"start": math.nan}
    with server_process(contender, folder, figures) as url, CONTENDERS[contender][1](url, samples) as calls:
        for phase, call in zip(("put", "get"), calls, strict=True):
            call(0)  # connects, and makes the imports that are put off until they are needed
            start = time.perf_counter()
            for number in range(1, puts + 1):
                result = call(number)
            figures[phase] = puts * samples.table.nbytes / 1e6 / (time.perf_counter() - start)
        assert result.equals(samples.table)
    if contender == "datastream":
        with server_process(contender, folder, again):
            pass
    shutil.rmtree(folder)
    return figures | {"start": again["start"], "both": 1 / (1 / figures["put"] + 1 / figures["get"])}


def run(scratch, scale, rounds):
    for name, (size, puts) in SHAPES.items():
        samples, puts = Samples(replace(WORKLOADS[name], samples=size).generate()), max(int(puts * scale), 1)
        results = {(contender, puts): [] for contender in CONTENDERS}
        for _ in range(rounds):
            for contender in CONTENDERS:
                results[contender, puts].append(measure(contender, scratch / "queue", samples, puts))
        results["datastream", GROWTH * puts] = [measure("datastream", scratch / "queue", samples, GROWTH * puts)]
        bare = statistics.median(figures["both"] for figures in results["bare Flight, synced files", puts])
        for (contender, count), measured in results.items():
            median = {key: statistics.median(figures[key] for figures in measured) for key in measured[0]}
            yield {
                "workload": f"{count} puts of {size} {name}",
                "contender": contender,
                "put MB/s": f"{median['put']:.0f}",
                "get MB/s": f"{median['get']:.0f}",
                "Mtok/s in and out": f"{median['both'] * samples.chunk(0).lengths.sum() / samples.table.nbytes:.1f}",
                "of bare Flight with synced files": f"{median['both'] / bare:.2f}",
                "server's private MB": f"{median['peak'] / 1024:.0f}",
                "restart s": "" if math.isnan(median["start"]) else f"{median['start']:.2f}",
            }
