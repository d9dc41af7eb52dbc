import threading
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
import threadpoolctl

from sdk import BackendError, BundleError, Retriever
from sdk._util import blas
from sdk._util import threads as parallel
from sdk._util.threads import Pool
from sdk.backends.batching import DynamicBatcher
from sdk.backends.onnx_runtime import OnnxRuntime
from sdk.backends.select import Request, open_backend
from tests.helpers import python, sample, tiny_bundle, tiny_graph, tiny_images, tiny_network


@pytest.mark.parametrize("fails_once", [False, True])
def test_requests_that_queue_up_share_a_batch_and_each_gets_its_own_rows(fails_once, monkeypatch):
    backend = OnnxRuntime(tiny_network().SerializeToString, tiny_graph(), 1)
    backend.batch_size, images, sizes = 4, tiny_images(5), []
    expected, run = backend.run({"image": images})["vector"], backend.run
    batcher, began = DynamicBatcher(backend, tiny_graph()), threading.Event()

    def busy(inputs, details):
        sizes.append(len(inputs["image"]))
        began.set()
        while len(sizes) == 1 and len(batcher._queue) < 5:
            began.wait()
        if fails_once and len(sizes) == 2:
            raise BackendError("once")
        return run(inputs, details=details)

    monkeypatch.setattr(backend, "run", busy)
    with ThreadPoolExecutor(5) as pool:
        futures = []
        for image in images:
            futures.append(pool.submit(batcher.run, {"image": image[None]}))
            began.wait()
    good = [n for n, future in enumerate(futures) if not future.exception()]
    assert sizes == ([1, 4, 3] if fails_once else [1, 4]) and len(good) == 5 - fails_once
    assert np.allclose([futures[n].result()["vector"][0] for n in good], expected[good], atol=1e-6)


@pytest.mark.parametrize(("bundle_stays", "threads"), [(True, 1), (False, 2)])
def test_a_call_keeps_to_its_own_thread_while_the_other_cores_are_taken(bundle_stays, threads):
    reads, inputs = [], {"image": tiny_images(2)}

    def read():
        reads.append(1)
        if len(reads) > 1 and not bundle_stays:
            raise BundleError("it is gone")
        return tiny_network().SerializeToString()

    backend = OnnxRuntime(read, tiny_graph(), 2)
    alone = backend.run(inputs)["vector"]
    assert len(reads) == 1
    with parallel.busy_thread():
        for outputs in Pool(2).ordered_map(backend.run, [inputs] * 3):
            assert np.allclose(outputs["vector"], alone, atol=1e-6)
    options = backend._session(busy_count=2).get_session_options()
    assert (len(reads), options.intra_op_num_threads) == (2, threads) and not parallel._working


def test_a_network_that_runs_beside_other_work_is_loaded_once():
    reads = []

    def read():
        reads.append(1)
        return tiny_network().SerializeToString()

    backend = OnnxRuntime(read, tiny_graph(), 2, busy_count=2)
    with parallel.busy_thread():
        Pool(2).run(backend.run, {"image": tiny_images(2)})
    assert len(reads) == 1


def test_nested_work_stays_within_the_budget_and_a_closed_pool_takes_none():
    pool, threads = Pool(2), set()

    def part():
        threads.add(threading.current_thread())

    def call():
        return pool.each(lambda x: pool.both(part, lambda: x)[1], range(5))

    futures = [pool.submit(call) for _ in range(20)]
    assert [future.result() for future in futures] == [list(range(5))] * 20 and len(threads) <= 2
    pool.close()
    assert not any(thread.is_alive() for thread in threads)
    with pytest.raises(BackendError, match="closed"):
        pool.run(print)


def test_callers_are_served_in_order():
    pool, began = Pool(1), []
    for future in [pool.submit(began.append, number) for number in range(50)]:
        future.result()
    assert began == list(range(50))


def test_a_failure_in_shared_work_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Pool(2).each(lambda x: 1 / x, [1, 2, 0, 3])


def test_a_retriever_keeps_to_its_threads_under_many_callers_and_leaves_none(tiny, tmp_path):
    def workers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("embedx")}

    before, queries = workers(), [sample("coffee.png")] * 16
    with Retriever(tmp_path / "s.db", tiny, threads=2) as retriever:
        retriever.add({"cup": queries[0]})
        with ThreadPoolExecutor(16) as callers:
            assert all(hits[0].verified for hits in callers.map(retriever.search, queries))
        assert len(workers() - before) == 2
    assert not workers() - before


def blas_threads():
    (numpys,) = [x for x in threadpoolctl.threadpool_info() if "numpy" in x["filepath"]]
    return numpys["num_threads"]


def test_blas_has_one_thread_while_ours_work_whoever_begins_and_ends():
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert Pool(2).run(blas_threads) == 1 and blas_threads() == 2
        (held := blas.blas.on_one_thread()).__enter__()
        assert blas_threads() == 1
        (last := threading.Thread(target=held.__exit__, args=(None,) * 3)).start()
        last.join()
        assert blas_threads() == 2


def test_an_applications_openmp_threads_are_left_alone():
    with threadpoolctl.threadpool_limits(2, "openmp"), blas._Blas().on_one_thread():
        assert faiss.omp_get_max_threads() == 2


FORKS = """
import os, signal, sys, threading, time, sdk
from tests.helpers import sample
signal.alarm(100)
image, retriever = sample("coffee.png", 120), sdk.Retriever(*sys.argv[1:])
retriever.add({"a": image})
def loop():
    while True: retriever.search(image)
for _ in range(2): threading.Thread(target=loop, daemon=True).start()
for number in range(40):
    time.sleep(0.01)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(number % 10 == 0 and not retriever.search(image)[0].verified)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""


def test_forks_beside_searching_threads_hang_neither_parent_nor_child(tiny, tmp_path):
    python("-c", FORKS, tmp_path / "s.db", tiny)


FORK_DURING_IMPORT = """
import sdk._util.forks, logging, os, signal, sys, threading, time
from PIL import Image
from sdk.preprocess.images import load_photo
def slow(event, arguments):
    if event == "exec" and "GifImagePlugin" in getattr(arguments[0], "co_filename", ""):
        began.set()
        time.sleep(0.5)
        logging.getLogger("as many modules do")
began, photo = threading.Event(), load_photo(Image.new("RGB", (8, 8)))
sys.addaudithook(slow)
threading.Thread(target=photo.jpeg).start()
assert began.wait(10)
if not (child := os.fork()):
    signal.alarm(5)
    photo.jpeg()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_forked_while_pillow_imports_its_plugins_does_not_hang():
    python("-c", FORK_DURING_IMPORT)


def test_an_int8_vector_does_not_depend_on_its_batch_mates(tmp_path):
    bundle = tiny_bundle(tmp_path / "bundle", "int8-cpu")
    backend, _ = open_backend(bundle, "net", Request(device="cpu", precision="int8"))
    images = tiny_images(4)
    images[0] = 120 + images[0] // 16  # its own scale is far finer than the batch's would be
    alone = backend.run({"image": images[:1]})["vector"][0]
    assert (backend.run({"image": images})["vector"][0] == alone).all()
    backend.batch_size = 4  # which is why the CPU takes one at a time
    assert (backend.run({"image": images})["vector"][0] != alone).any()
