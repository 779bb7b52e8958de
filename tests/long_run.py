"""Spreads the jobs of a long run over quiet processes, and outlives those that crash."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import torch

MOST_SECONDS = 1800  # for one job


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _prepare(warm_up):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.backends.cudnn.allow_tf32 = False  # as in conftest.py
    torch.set_num_threads(2)  # processes share the cores, but parallel loops are to be tested
    warm_up()
    # What is loaded by now stays, and the collector would walk it in every job.
    gc.freeze()


def _guarded(work, job):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    result = work(*job)
    faulthandler.cancel_dump_traceback_later()
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # it would fail every later job too
            os._exit(1)
    return result


def results_of(work, jobs, processes, warm_up):
    """Yields `work(*job)` for each job in order, or None where it crashed or hung."""
    own = threading.local()

    def run(job):
        if getattr(own, "pool", None) is None:
            context = multiprocessing.get_context("spawn")
            own.pool = ProcessPoolExecutor(1, context, _prepare, (warm_up,))
        try:
            return own.pool.submit(_guarded, work, job).result()
        except BrokenExecutor:
            own.pool = None
            return None

    with ThreadPoolExecutor(processes) as lanes:
        yield from lanes.map(run, jobs)
