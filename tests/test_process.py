"""Threads, forks, interrupts and exhausted memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch._dynamo.guards import CheckFunctionManager
from torch._subclasses import FakeTensorMode

import ferrite
from against_eager import assert_values_match, compile_whole
from fresh_process import run_python


def test_threads_compile_and_call_at_once(device):
    programs = [lambda x: x.softmax(-1), lambda x: x.var(0) + 1, lambda x: (x * 2).cumsum(1)]
    # Overlapping calls with `fullgraph` would leave Dynamo skipping frames in all later tests.
    compiled = [torch.compile(program, backend="ferrite", dynamic=True) for program in programs]

    def work(number):
        for step in range(30):
            x, which = randn(3 + number + 40 * (step % 4), 70, device=device), (number + step) % 3
            assert_values_match(compiled[which](x), programs[which](x))

    # Each call sets this flag and puts back what it found, so overlapping calls can leave it set.
    restored = torch._dynamo.config.patch(assume_static_by_default=True)
    with restored, ferrite.explain() as report, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(report.kernels) >= len(programs)
    assert report.fallbacks == []


def test_running_out_of_memory_is_pytorchs_error(device):
    compiled = compile_whole(lambda x, n: x.expand(n, -1) + 1, dynamic=True)
    x = randn(1000, device=device)
    compiled(x, 3)
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
        compiled(x, 2**40)
    assert_values_match(compiled(x, 5), x.expand(5, -1) + 1)


def test_interrupt_ends_a_build_and_the_next_call_works(tmp_path):
    compiler = tmp_path / "slow-c++"
    flag = tmp_path / "interrupted"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *version*) exec c++ "$@";; esac\n'
        f'test -e {flag} && exec c++ "$@"\ntouch {flag}\nkill -INT 0\nsleep 600\n'
    )
    compiler.chmod(0o755)
    process = run_python(
        """
        import os, signal, torch, ferrite
        os.setsid()  # as a terminal does, the compiler's script interrupts the whole group
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compiled = torch.compile(lambda x: x + 1, backend="ferrite")
        try:
            compiled(torch.ones(2))
        except KeyboardInterrupt:
            print("interrupted", compiled(torch.ones(2)).tolist())
        """,
        CXX=str(compiler),
        FERRITE_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert process.stdout == "interrupted [2.0, 2.0]\n", process.stderr


def test_forked_worker_compiles_after_a_thread_that_has_ended():
    process = run_python(
        """
        import threading, torch, ferrite
        compiled = torch.compile(
            lambda x: (x * 2).sum(-1), backend="ferrite", dynamic=True, fullgraph=True
        )
        first = threading.Thread(target=compiled, args=[torch.randn(600, 600)])
        first.start()
        first.join()

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, number):
                return compiled(torch.ones(600 + number, 600 if number else 7))[0]

        loader = torch.utils.data.DataLoader(
            Rows(), num_workers=1, timeout=120, multiprocessing_context="fork"
        )
        print([x.item() for x in loader])
        """,
        CUDA_VISIBLE_DEVICES="",  # Dynamo cannot trace after a fork if it has a GPU
    )
    assert process.stdout == "[14.0, 1200.0]\n", process.stderr


def test_a_dropped_model_is_freed(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU()).to(device)
    weight = weakref.ref(model[0].weight.untyped_storage())
    compile_whole(model)(randn(2, 4, device=device)).sum().backward()
    del model
    gc.collect()
    assert weight() is None


def test_a_reset_frees_guards_and_traced_shapes():
    def guards_alive():
        gc.collect()
        return sum(type(x) is CheckFunctionManager for x in gc.get_objects())

    def cycle(width):
        compile_whole(nn.LayerNorm(width))(randn(2, width))
        assert FakeTensorMode.cache
        torch.compiler.reset()
        assert not FakeTensorMode.cache
        return guards_alive()

    assert cycle(3) >= cycle(4)


def test_the_users_names_stay_out_of_generated_source(device):
    hostile = '"; */ int oops = $(false); //'
    model = nn.Sequential()
    model.add_module(hostile, nn.LayerNorm(8, device=device))
    x = randn(3, 8, device=device)
    with ferrite.explain() as report:
        assert_values_match(torch.compile(model, backend="ferrite")(x), model(x))
    assert report.kernels
    assert not any("oops" in kernel.source + kernel.name for kernel in report.kernels)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_tracing_leaves_the_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(RuntimeError, match="broadcast"):
            torch.compile(lambda x, y: x + y, backend="ferrite")(torch.ones(2), torch.ones(3))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
