"""Plays out the lives of many processes around caches in a folder, and prints what each saw.

They are forked from this one, so that PyTorch is imported once.
"""

import ctypes
import hashlib
import json
import logging
import multiprocessing
import os
import sys
from pathlib import Path

import torch

from ferrite import _core

FORK = multiprocessing.get_context("fork")


def first_graph(x):
    return x.softmax(1)


def second_graph(x):
    return x.sum(0)


def live(cache, options, fault, widths, pipe):
    os.environ["FERRITE_CACHE_DIR"] = str(cache)
    if fault:
        ctypes.CDLL(None).break_writes(str(cache).encode(), fault == "kill")
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("ferrite").addHandler(handler)

    torch.set_num_threads(2)
    digests = {}
    for program in (first_graph, second_graph):
        compiled = torch.compile(
            program, backend="ferrite", dynamic=len(widths) > 1, options=options
        )
        for width in widths:
            x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
            got = compiled(x)
            torch.testing.assert_close(got, program(x))
            digests[f"{program.__name__} {width}"] = hashlib.sha1(got.numpy()).hexdigest()
    counters = _core.counters()
    work = {name: getattr(counters, name) for name in ("builds", "cache_hits", "timed_launches")}
    pipe.send(work | {"warnings": warnings, "digests": digests})


def start(cache, options=None, fault=None, widths=(600,)):
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=live, args=(cache, options, fault, widths, theirs))
    process.start()
    return process, ours


def finish(started):
    process, pipe = started
    process.join()
    return {"exit": process.exitcode} | (pipe.recv() if process.exitcode == 0 else {})


def run(*arguments, **settings):
    return finish(start(*arguments, **settings))


def main(folder):
    # Threads do not survive a fork, so none may be started before it.
    torch.set_num_threads(1)
    torch.compile(lambda x: x.view(-1), backend="ferrite", dynamic=True)(torch.ones(2, 3))
    seen = {}

    wide = {"search": "wide"}
    seen["first"] = run(folder / "shared", wide)
    seen["second"] = run(folder / "shared", wide)
    entries = sorted(path for path in (folder / "shared").rglob("*") if path.is_file())
    foreign = entries[0].read_bytes()
    for number, path in enumerate(entries):
        path.write_bytes([path.read_bytes()[:-1], foreign, b""][number % 3])
    seen["damaged"] = run(folder / "shared", wide)
    seen["repaired"] = run(folder / "shared", wide)

    # The victim gets to write first, or the others might leave it nothing to write.
    victim = start(folder / "crowded", fault="kill")
    while victim[0].is_alive() and not (folder / "crowded").exists():
        victim[0].join(0.01)
    crowd = [victim, *(start(folder / "crowded") for _ in range(7))]
    seen["crowd"] = [finish(started) for started in crowd]
    seen["after the crowd"] = run(folder / "crowded")

    (folder / "file").touch()
    exact = {"deterministic": True, "search": "wide"}
    seen["unwritable"] = run(folder / "file" / "cache", exact, widths=(50, 200_000))
    seen["full"] = run(folder / "full", exact, fault="full", widths=(200_000, 50))
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
