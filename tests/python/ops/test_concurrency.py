"""Threads, streams and CUDA graphs."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ragtile
import reference
import torch
from operands import assert_rows_equal, integers, normal, offsets

RACY_SIZES = [1, 128, 129, 2] * 64


def test_calls_from_new_threads(device):
    a, b, offs = normal([100, 200], 256, 256, device)
    expected = ragtile.grouped_gemm(a, b, offs)
    outs = [torch.empty_like(expected) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda out: ragtile.grouped_gemm(a, b, offs, out=out), outs):
            assert_rows_equal(result, expected)


def test_thread_count_changes_no_bit():
    a, b, offs = normal([5, 300], 200, 300, "cpu")
    expected = ragtile.grouped_gemm(a, b, offs, out_dtype=torch.float32)
    threads = torch.get_num_threads()
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            assert_rows_equal(ragtile.grouped_gemm(a, b, offs, out_dtype=torch.float32), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(2048, 128), (256, 128), (1024, 1408)])
def test_a_thousand_runs_beside_a_copy_give_the_same_bits(n, k):
    a, b, offs = integers(RACY_SIZES, n, k, "cuda", spare=1000)
    expected = reference.grouped_gemm(a, b, RACY_SIZES).bfloat16()
    source, target = torch.empty(2, 2**26, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())  # `target` may be memory that is still being read
    out = torch.empty_like(expected)
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(1000):
        with torch.cuda.stream(side):
            target.copy_(source)
        wrong |= (ragtile.grouped_gemm(a, b, offs, out=out.fill_(torch.nan)) != expected).any()
    torch.cuda.synchronize()
    assert not wrong


@pytest.mark.gpu
def test_calls_and_replays_that_overlap_on_several_streams():
    a, b, offs = integers(RACY_SIZES, 2048, 128, "cuda")
    expected = reference.grouped_gemm(a, b, RACY_SIZES)
    outs = torch.empty(4, *expected.shape, dtype=torch.bfloat16, device="cuda")
    # A quarter of the GPU each, so that all four really run at once.
    jobs = [lambda out=out: ragtile.grouped_gemm(a, b, offs, out=out, max_sms=32) for out in outs]
    streams = [torch.cuda.Stream() for _ in jobs]
    for index in (2, 3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=streams[0]):
            jobs[index]()
        jobs[index] = graph.replay
    for _ in range(10):
        outs.fill_(torch.nan)
        torch.cuda.synchronize()
        for job, stream in zip(jobs, streams, strict=True):
            with torch.cuda.stream(stream):
                job()
        torch.cuda.synchronize()
        for out in outs:
            assert_rows_equal(out, expected)


@pytest.mark.gpu
def test_work_queued_behind_a_delay_on_a_side_stream():
    x, w = torch.randn(300, 256, device="cuda"), torch.randn(2, 128, 256, device="cuda")
    b, offs = ragtile.quantize(w, "fp8_128x128"), offsets([100, 200], "cuda")
    expected = ragtile.grouped_gemm(ragtile.quantize(x, "fp8_1x128"), b, offs)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = ragtile.grouped_gemm(ragtile.quantize(late.copy_(x), "fp8_1x128"), b, offs)
    torch.cuda.synchronize()
    assert_rows_equal(result, expected)


@pytest.mark.gpu
def test_a_chain_of_our_kernels_waits_for_each_link():
    """Each kernel may start before the last has ended, and buffers are reused at once."""
    start = torch.randn(3000, 1024, device="cuda")
    b = ragtile.quantize(torch.randn(2, 1024, 1024, device="cuda") / 32, "fp8_128x128")
    offs = offsets([1000, 2000], "cuda")

    def chain(pause):
        x = start
        for _ in range(20):
            for link in (
                lambda x: ragtile.quantize(x, "nvfp4"),
                ragtile.dequantize,
                lambda x: ragtile.quantize(x, "fp8_1x128"),
                lambda a: ragtile.grouped_gemm(a, b, offs),
            ):
                x = link(x)
                pause()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert_rows_equal(result, expected)


@pytest.mark.gpu
def test_a_graph_replays_with_other_group_sizes():
    x = torch.randn(256, 256, device="cuda")
    _, b, offs = normal([64] * 4, 512, 256, "cuda")

    def run():
        return ragtile.grouped_gemm(ragtile.quantize(x, "fp8_1x128"), b, offs, max_sms=2)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    ragtile.grouped_gemm(*normal([3000, 5000], 2048, 256, "cuda"))
    for sizes in ([0, 255, 0, 1], [1, 0, 0, 0], [64] * 4):
        offs.copy_(offsets(sizes, "cuda"))
        x.normal_()
        graph.replay()
        assert_rows_equal(result, run())


@pytest.mark.gpu
def test_more_graphs_than_one_chunk_of_counters():
    sizes = [300, 300]
    a, b, offs = integers(sizes, 256, 128, "cuda")
    out = torch.empty(600, 256, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(1100):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            ragtile.grouped_gemm(a, b, offs, out=out, max_sms=1)
            graph.capture_end()
    graph.replay()
    assert_rows_equal(out, reference.grouped_gemm(a, b, sizes))


@pytest.mark.gpu
def test_validate_is_refused_during_a_capture():
    a, b, offs = normal([8], 128, 128, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ragtile.grouped_gemm(a, b, offs)
        with pytest.raises(ValueError, match="validate is set"):
            ragtile.grouped_gemm(a, b, offs, validate=True)


@pytest.mark.gpu
def test_a_call_is_one_launch_and_allocates_only_its_output():
    a, b, offs = normal([300, 1, 723], 256, 1000, "cuda")
    ragtile.grouped_gemm(a, b, offs)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = ragtile.grouped_gemm(a, b, offs)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    on_device = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert ["grouped_gemm_kernel" in event.name for event in on_device] == [True]


@pytest.mark.gpu
def test_max_sms_is_the_size_of_the_grid(tmp_path):
    a, b, offs = normal([3000], 2048, 128, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for max_sms in (1, 7, 20):
            ragtile.grouped_gemm(a, b, offs, max_sms=max_sms)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    odd = 6 if ragtile.gemm_kernels() == "hopper" else 7  # Hopper's blocks come in pairs.
    assert [e["args"]["grid"][0] for e in events if e.get("cat") == "kernel"] == [1, odd, 20]


COUNT_THREADS = """
import os, threading, ragtile, torch
torch.set_num_threads(1)
x = torch.ones(1024, 256)
a, b, out = ragtile.quantize(x, "fp8_1x128"), ragtile.quantize(x, "fp8_128x128"), x @ x.T

def multiply():
    before = len(os.listdir("/proc/self/task"))
    ragtile.gemm(a, b, out=out)
    print(len(os.listdir("/proc/self/task")) - before)

threading.Thread(target=multiply).start()
"""


def test_a_new_thread_follows_set_num_threads():
    environment = os.environ | {"OMP_NUM_THREADS": "4"}
    started = subprocess.check_output([sys.executable, "-c", COUNT_THREADS], env=environment)
    assert int(started) == 0
