"""Worker processes, made by fork and by spawn."""

import functools
import multiprocessing
import os
import tempfile
import threading
import time

import nxrt
from nxrt.compiler import pipeline
from tests.abi.process import isolated
from tests.options.support import configured
from tests.platforms.marks import needs_fork
from tests.reliability.models import (
    VARYING,
    check_three_parts,
    check_varying,
    three_parts,
    varying_feeds,
)
from tests.runtime.test_inputs import block, block_by_numpy, block_feeds
from tests.support import assert_close, check, nxrt_session, one_node, random


def exit_codes(method, work, count=2):
    workers = [multiprocessing.get_context(method).Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
        worker.kill()
    return [worker.exitcode for worker in workers]


def create_and_run():
    check_three_parts(three_parts())


def test_spawned_workers():
    create_and_run()
    assert exit_codes("spawn", create_and_run) == [0, 0]


@needs_fork
@isolated
def test_forked_workers_use_their_parents_sessions_and_their_own():
    threaded, varying, feeds = nxrt_session(block()), nxrt_session(VARYING), block_feeds(4, 300)
    wanted = block_by_numpy(None, feeds)

    def work():
        for _ in range(20):
            assert_close(threaded.run(None, feeds), wanted)
        check_varying(varying, os.getpid() % 3)
        create_and_run()

    work()
    assert exit_codes("fork", work) == [0, 0]
    work()


@needs_fork
@isolated
def test_a_fork_while_another_thread_compiles():
    from nxrt.jit import build

    os.environ["NXRT_COMPILE_WORKERS"] = "0"
    create_and_run()
    optimize, is_inside = build._optimize, threading.Event()

    def slowly(*arguments):
        build._optimize = optimize
        is_inside.set()
        time.sleep(0.5)
        optimize(*arguments)

    build._optimize = slowly
    with tempfile.TemporaryDirectory() as os.environ["NXRT_CACHE_DIR"]:
        compiler = threading.Thread(target=check, args=one_node("Abs", random(9)))
        compiler.start()
        is_inside.wait()
        assert exit_codes("fork", lambda: check(*one_node("Floor", random(9))), 1) == [0]
        compiler.join()


@needs_fork
@isolated
def test_a_fork_while_another_thread_builds_a_variant_of_the_same_session():
    with tempfile.TemporaryDirectory() as folder:
        profiled = configured(enable_profiling=True, profile_file_prefix=f"{folder}/profile")
        for session in nxrt_session(VARYING), nxrt.session(VARYING, profiled, strict=True):
            is_inside = threading.Event()

            def slowly(*arguments, plan=pipeline.plan_for_cpu, is_inside=is_inside):
                pipeline.plan_for_cpu = plan
                is_inside.set()
                time.sleep(0.5)
                return plan(*arguments)

            pipeline.plan_for_cpu = slowly
            builder = threading.Thread(target=session.run, args=(None, varying_feeds(0)))
            builder.start()
            is_inside.wait()
            assert exit_codes("fork", functools.partial(check_varying, session, 1), 1) == [0]
            builder.join()
